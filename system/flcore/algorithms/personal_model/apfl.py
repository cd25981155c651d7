"""APFL: a client predicts with a learned mixture of the global model and a personal one."""

import torch
from torch import Tensor, nn

from flcore import ops
from flcore.algorithms.baselines.fedavg import FedAvgClient, FedAvgServer
from flcore.algorithms.personal import PersonalClient
from flcore.api import Batch, Message, Method, Model, Options, Rate, Weights, cross_entropy, option, register


class APFLOptions(Options):
    alpha: float = option(
        0.5, "the personal model's share of the mixture at first", at_least=0, at_most=1, search=(0.75, 0.25)
    )
    fixed_alpha: bool = option(False, "keep that share instead of learning it", search=(True,))


def mixture_step(
    model: Model, batch: Batch, rate: Rate, mixture: Model, personal: Weights, alpha: Tensor, is_fixed: bool
) -> Tensor:
    w, u, v = (list(each.values()) for each in (ops.trainable(model), ops.trainable(mixture), personal))
    with torch.no_grad():
        for shared, own, mixed in zip(w, v, u, strict=True):
            torch.lerp(shared, own, alpha, out=mixed)
    loss, mixture_loss = cross_entropy(model, batch), cross_entropy(mixture, batch)
    grads = ops.gradients(loss + mixture_loss, w + u)
    at_w, at_u, personal_rate = grads[: len(w)], grads[len(w) :], rate * alpha
    if not is_fixed:
        with torch.no_grad():
            alpha.sub_(rate * ops.dot(torch._foreach_sub(v, w), at_u)).clamp_(0, 1)
    ops.descend(w, at_w, rate)
    ops.descend(v, at_u, personal_rate)
    return loss + mixture_loss


class APFLClient(PersonalClient, FedAvgClient):
    options: APFLOptions

    def setup(self) -> None:
        super().setup()
        self.state.alpha = self.tensor(self.options.alpha)

    def update(self, model: Model, msg: Message) -> None:
        # The personal model never runs, so its batch-norm statistics are those of the mixture.
        mixture = self.scratch_model(self.state.personal).train()
        personal, alpha = ops.clone(ops.trainable(mixture)), self.state.alpha.clone()
        inputs = {"mixture": mixture, "personal": personal, "alpha": alpha}
        self.fit(model, step=mixture_step, inputs=inputs | {"is_fixed": self.options.fixed_alpha})
        ops.load(mixture, personal)
        self.state.personal, self.state.alpha = mixture.state_dict(), alpha

    def predictor(self, msg: Message) -> nn.Module:
        return self.scratch_model(ops.mix(msg["model"], self.state.personal, self.state.alpha))


register(
    Method(
        "APFL",
        FedAvgServer,
        APFLClient,
        APFLOptions,
        personal=True,
        sgd_only=True,
        paper="Adaptive Personalized Federated Learning, arXiv 2003.13461",
        sends="the global model",
        departures=("Clients are averaged by size, and the share is kept between 0 and 1.",),
        unlike_pfllib=(
            "The personal model and the share descend the loss of the mixture, which is never stored.",
            "`-al` defaults to 0.5, not 1, and the share has no decay.",
        ),
    )
)
