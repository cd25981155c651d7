"""Split learning: embeddings go up, and their gradients come down.

A round's gradients travel with the next round's request, so that a round is one exchange. A party applies
them before it does anything else, which makes every step that of the joined network.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flcore.api import Client, Message, Method, Party, Reply, Samples, Server
from flcore.data.spec import Split
from flcore.training.optimizers import OPTIMIZERS, Adam
from flcore.training.streams import generator
from flcore.vertical.network import TOP, bottom_of, forward, piece
from flcore.vertical.settings import SplitOptions

_SCORING_BATCH = 1024


class LabelHolder(Server):
    labels: dict[Split, Tensor]
    """Handed over in the server's process, since workers are sent all that is in the job."""

    def setup(self) -> None:
        self.state.weights, self.state.history = piece(self.initial, TOP), []
        self.state.gradients = [None] * self.num_clients

    def broadcast(self) -> Message:
        return {"rows": self._rows()}

    def send(self, client: int) -> Message:
        return {"gradient": self.state.gradients[client]}

    def aggregate(self, replies: Iterable[Reply]) -> None:
        in_party_order = sorted(replies, key=lambda reply: reply.client)
        embeddings = torch.cat([reply["embeddings"] for reply in in_party_order], dim=1).requires_grad_()
        rows, top = self._rows(), _trainable(self)
        with torch.enable_grad():
            y = self.labels["train"] if rows is None else self.labels["train"][rows]
            loss = loss_of(forward(top, embeddings), y)
        down, *gradients = torch.autograd.grad(loss, [embeddings, *top.values()])
        self.state.gradients = list(down.chunk(self.num_clients, dim=1))
        _step(self, gradients, self.round)

    def _rows(self) -> Tensor | None:
        """This round's batch; None stands for all rows."""
        count, size = len(self.labels["train"]), self.cfg.batch_size
        if size >= count:
            return None
        epoch, batch = divmod(self.round, -(-count // size))
        return self.tensor(_shuffled(count, self._setting.seed, epoch)[batch * size : (batch + 1) * size])


class ColumnHolder(Client):
    def setup(self) -> None:
        self.state.weights, self.state.history = piece(self.initial, bottom_of(self.id)), []
        self.state.rows = None

    def train(self, msg: Message) -> Message:
        self._learn(msg["gradient"])
        self.state.rows = msg["rows"]
        self._workspace.steps += 1
        return {"embeddings": forward(self.state.weights, self._batch())}

    def embed_all(self, msg: Message) -> Message:
        """For scoring, after which changes to the state are dropped."""
        self._learn(msg["gradient"])
        test = self._workspace.site.samples([self.id], "test")
        return {"train": self._embedded(self.data), "test": self._embedded(test)}

    def _learn(self, gradient: Tensor | None) -> None:
        """Finish the last round's step. Its forward pass is repeated, as a graph cannot outlive a call."""
        if gradient is not None:
            bottom = _trainable(self)
            # Given a gradient to start from, autograd would first import its symbolic shapes, for a second.
            pulled_back = (forward(bottom, self._batch()) * gradient).sum()
            _step(self, torch.autograd.grad(pulled_back, list(bottom.values())), self.round - 1)

    def _batch(self) -> Tensor:
        rows = None if self.state.rows is None else self.state.rows.cpu().numpy()
        (chunk,) = self.data.chunks(rows, self.cfg.batch_size)
        return chunk.rows.x

    def _embedded(self, data: Samples) -> Tensor:
        batches = (batch for chunk in data.chunks(None, _SCORING_BATCH) for batch in chunk.batches())
        return torch.cat([forward(self.state.weights, batch.x) for batch in batches])


def loss_of(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return functional.mse_loss(outputs.squeeze(1), y)
    return functional.cross_entropy(outputs, y)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return generator((seed, "rows", epoch)).permutation(count)


def _trainable(side: Party) -> dict[str, Tensor]:
    return {name: tensor.detach().requires_grad_() for name, tensor in side.state.weights.items()}


def _step(side: Party, gradients: Sequence[Tensor], round: int) -> None:
    """Update one side's weights. Unlike in horizontal runs, the optimizer's history outlives the round."""
    cfg, state = side.cfg, side.state
    state.weights = {name: tensor.clone() for name, tensor in state.weights.items()}
    optimizer = OPTIMIZERS[str(cfg.optimizer)](list(state.weights.values()))
    for slot, before in zip(optimizer.history, state.history, strict=False):
        torch._foreach_copy_(slot, before)
    if isinstance(optimizer, Adam):
        optimizer.steps += round
    assert cfg.local_learning_rate is not None
    rate = cfg.local_learning_rate * (cfg.learning_rate_decay_gamma**round if cfg.learning_rate_decay else 1)
    decayed = torch._foreach_add(list(gradients), optimizer.parameters, alpha=side.options.weight_decay)
    optimizer.step(list(decayed), rate)
    state.history = optimizer.history


VERTICAL = Method("Vertical", LabelHolder, ColumnHolder, SplitOptions)
