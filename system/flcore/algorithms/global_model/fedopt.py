"""FedAdagrad, FedAdam and FedYogi: the server feeds the clients' mean update to an adaptive optimiser."""

from collections.abc import Iterable

import torch
from torch import Tensor

from flcore import ops
from flcore.algorithms.baselines.fedavg import FedAvgClient, FedAvgServer
from flcore.api import Method, Options, Reply, Weights, option, reads, register


class FedOptServer(FedAvgServer):
    """Steps the parameters along a `direction` made from the mean update. Buffers are only averaged."""

    @reads("model", only_mean=True)
    def aggregate(self, replies: Iterable[Reply]) -> None:
        before = self.parameters(self.state.model)
        super().aggregate(replies)
        update = ops.subtract(self.parameters(self.state.model), before)
        self.state.model |= ops.add(before, self.direction(update), self.options.server_learning_rate)

    def direction(self, update: Weights) -> Weights:
        raise NotImplementedError


class FedAdagradOptions(Options):
    server_learning_rate: float = option(
        0.01, "step size of the server's optimiser", at_least=0, search=(0.03, 0.003, 0.1)
    )
    beta1: float = option(0.0, "decay of the updates' mean", at_least=0, below=1)
    tau: float = option(
        1e-3, "added to the step's divisor; smaller is more adaptive", above=0, search=(0.01, 0.0001)
    )


class FedAdamOptions(FedAdagradOptions):
    beta1: float = option(0.9, "decay of the updates' mean", at_least=0, below=1)
    beta2: float = option(0.99, "decay of their squares' mean", at_least=0, below=1)


class FedAdagradServer(FedOptServer):
    def setup(self) -> None:
        super().setup()
        self.state.mean = ops.zeros_like(self.parameters(self.initial))
        self.state.squares = {k: torch.full_like(t, self.options.tau**2) for k, t in self.state.mean.items()}

    def direction(self, update: Weights) -> Weights:
        state = self.state
        state.mean = ops.mix(update, state.mean, self.options.beta1)
        state.squares = {k: self.accumulate(v, update[k].square()) for k, v in state.squares.items()}
        return {k: state.mean[k] / (v.sqrt() + self.options.tau) for k, v in state.squares.items()}

    def accumulate(self, squares: Tensor, square: Tensor) -> Tensor:
        return squares + square


class FedAdamServer(FedAdagradServer):
    def accumulate(self, squares: Tensor, square: Tensor) -> Tensor:
        return square.lerp(squares, self.options.beta2)


class FedYogiServer(FedAdagradServer):
    def accumulate(self, squares: Tensor, square: Tensor) -> Tensor:
        return squares - (1 - self.options.beta2) * square * (squares - square).sign()


PAPER = "Adaptive Federated Optimization, ICLR 2021"
register(
    Method("FedAdagrad", FedAdagradServer, FedAvgClient, FedAdagradOptions, paper=PAPER, sends="the model")
)
register(Method("FedAdam", FedAdamServer, FedAvgClient, FedAdamOptions, paper=PAPER, sends="the model"))
register(Method("FedYogi", FedYogiServer, FedAvgClient, FedAdamOptions, paper=PAPER, sends="the model"))
