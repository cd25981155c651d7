"""FedADMM: clients descend an augmented Lagrangian, and the server tracks their augmented models."""

from collections.abc import Iterable

from flcore import ops
from flcore.algorithms.baselines.fedavg import FedAvgServer
from flcore.api import Client, Message, Method, Options, Pull, Reply, option, register


class FedADMMOptions(Options):
    rho: float = option(1.0, "weight of the Lagrangian's quadratic term", above=0, search=(0.1, 0.01))
    server_learning_rate: float | None = option(
        None, "step size along the mean upload (default: the share of all clients that sent one)", at_least=0
    )


class FedADMMServer(FedAvgServer):
    options: FedADMMOptions

    def aggregate(self, replies: Iterable[Reply]) -> None:
        change, buffers = ops.Mean(), ops.Mean()
        for reply in replies:
            change.add(reply["change"])
            buffers.add(reply["buffers"], reply.num_samples)
        rate = self.options.server_learning_rate
        rate = change.total / self.num_clients if rate is None else rate
        self.state.model = ops.add(self.state.model, change.result(), rate) | buffers.result()


class FedADMMClient(Client):
    options: FedADMMOptions
    commit_on_arrival = True  # The global model must stay the mean of the augmented ones.

    def setup(self) -> None:
        self.state.primal = self.parameters(self.initial)
        self.state.dual = ops.zeros_like(self.state.primal)

    def train(self, msg: Message) -> Message:
        model, rho = self.scratch_model(msg["model"], self.state.primal), self.options.rho
        self.fit(model, pull=Pull(msg["model"], rho), shift=self.state.dual)
        weights = model.state_dict()
        primal = self.parameters(weights)
        residual = ops.subtract(primal, msg["model"])
        change = ops.add(ops.subtract(primal, self.state.primal), residual)  # Of primal + dual / rho.
        self.state.primal, self.state.dual = primal, ops.add(self.state.dual, residual, rho)
        return {"change": change, "buffers": self.buffers(weights)}


register(
    Method(
        "FedADMM",
        FedADMMServer,
        FedADMMClient,
        FedADMMOptions,
        paper=(
            "FedADMM: A Robust Federated Deep Learning Framework with Adaptivity to System Heterogeneity, "
            "ICDE 2022"
        ),
        sends="the model down, the change in the client's augmented model up",
        departures=(
            "Every client runs `-ls` epochs, not a random number of them.",
            "Clients go on from their own last model, so that the server tracks the mean augmented model. "
            "The authors' code restarts them from the global one and measures their change from there.",
            "`--rho` defaults to 1: at the authors' 0.01, one short epoch leaves the clients' models apart.",
        ),
    )
)
