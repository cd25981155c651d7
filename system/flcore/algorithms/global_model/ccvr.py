"""CCVR: after FedAvg, the head is retrained on features drawn from one Gaussian a class."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flcore import ops
from flcore.algorithms.baselines.fedavg import FedAvgClient, FedAvgServer
from flcore.api import Message, Method, Options, option, register

RIDGE = 1e-5
"""The share of the total variance added to each feature's, so that a singular covariance can be factored."""


class CCVROptions(Options):
    virtual_samples: int = option(200, "features drawn for each class", at_least=1, search=(1000,))
    server_epochs: int = option(10, "passes over them, after the last round", at_least=0)
    server_learning_rate: float = option(0.01, "step size of those passes", at_least=0, search=(0.001, 0.1))


class Moments(NamedTuple):
    size: int
    mean: Tensor
    scatter: Tensor
    """The sum of the centred features' outer products."""

    @classmethod
    def of(cls, features: Tensor) -> "Moments":
        mean = features.mean(0)
        return cls(len(features), mean, (features - mean).T @ (features - mean))

    def pooled_with(self, other: "Moments") -> "Moments":
        size, gap = self.size + other.size, other.mean - self.mean
        scatter = torch.addr(self.scatter + other.scatter, gap, gap, alpha=self.size * other.size / size)
        return Moments(size, self.mean + gap * (other.size / size), scatter)

    def sample(self, noise: Tensor) -> Tensor:
        covariance = self.scatter / max(self.size - 1, 1)
        covariance.diagonal().add_(RIDGE * covariance.trace() + 1e-20)
        return self.mean + noise @ torch.linalg.cholesky(covariance).T


class CCVRServer(FedAvgServer):
    options: CCVROptions

    def finish(self) -> None:
        if not self.options.server_epochs:
            return
        features, labels = self._virtual_features()
        model, rng = self.scratch_model(self.state.model), self.rng("order")
        parameters = ops.trainable(model.head.train()).values()
        for _ in range(self.options.server_epochs):
            for rows in self.tensor(rng.permutation(len(labels))).split(self.cfg.batch_size):
                loss = nn.functional.cross_entropy(model.head(features[rows]), labels[rows])
                ops.descend(parameters, ops.gradients(loss, parameters), self.options.server_learning_rate)
        self.state.model = model.state_dict()

    def _virtual_features(self) -> tuple[Tensor, Tensor]:
        pooled: dict[int, Moments] = {}
        for reply in self.ask("measure", {"base": ops.select(self.state.model, "base")}):
            for label, fields in reply["moments"].items():
                moments = Moments(*fields)
                pooled[label] = pooled[label].pooled_with(moments) if label in pooled else moments
        held, count, rng = sorted(pooled), self.options.virtual_samples, self.rng("features")
        drawn = [
            pooled[label].sample(self.tensor(rng.normal(size=(count, self.feature_dim)))) for label in held
        ]
        return torch.cat(drawn), self.tensor(np.repeat(held, count))


class CCVRClient(FedAvgClient):
    def measure(self, msg: Message) -> Message:
        features, labels = self.infer(self.scratch_model(msg["base"]).base), self.data.y
        return {"moments": {c: Moments.of(features[labels == c]) for c in labels.unique().tolist()}}


register(
    Method(
        "CCVR",
        CCVRServer,
        CCVRClient,
        CCVROptions,
        needs_head=True,
        paper=(
            "No Fear of Heterogeneity: Classifier Calibration for Federated Learning with Non-IID Data, "
            "NeurIPS 2021"
        ),
        sends="the model; after the last round, each class's feature count, mean and covariance up",
        departures=(
            "Features are modelled as the base gives them, with no power transform.",
            "The head is retrained with plain SGD. Scores before the last are FedAvg's.",
        ),
    )
)
