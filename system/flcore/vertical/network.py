"""The parties' bottom models and the server's top model, as one network that they each hold a piece of."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from flcore.api import DataSpec, Model, Weights
from flcore.models import Architecture, ModelOptions
from flcore.vertical.settings import SplitOptions


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    if not hidden:
        return nn.Sequential(nn.Linear(inputs, outputs))
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class Piece:
    """One side's `perceptron`, as functions of a single vector of weights.

    With a module and autograd, bookkeeping would take several times as long as a small step's arithmetic.
    """

    def __init__(self, joined: Weights, party: int | None) -> None:
        """`party` is None for the top model."""
        prefix = "head." if party is None else f"base.parties.{party}."
        self._initial = {
            name.removeprefix(prefix): t for name, t in joined.items() if name.startswith(prefix)
        }
        self._sizes = [tensor.numel() for tensor in self._initial.values()]

    def initial(self) -> Tensor:
        return nn.utils.parameters_to_vector(self._initial.values())

    def state_dict(self, weights: Tensor) -> Weights:
        return {
            name: tensor.clone() for name, tensor in zip(self._initial, self._layers(weights), strict=True)
        }

    def forward(self, weights: Tensor, x: Tensor) -> Tensor:
        *first, weight, bias = self._layers(weights)
        return functional.linear(_hidden(first, x), weight, bias)

    def backward(
        self, weights: Tensor, x: Tensor, gradient: Tensor, to_inputs: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """From the outputs' gradient to that of the weights and, if asked, to that of `x`."""
        *first, weight, _ = self._layers(weights)
        hidden = _hidden(first, x)
        parts = [gradient.T.mm(hidden).view(-1), gradient.sum(0)]
        if first:
            gradient, weight = gradient.mm(weight).mul_(hidden.sign_()), first[0]
            parts[:0] = gradient.T.mm(x).view(-1), gradient.sum(0)
        return torch.cat(parts), gradient.mm(weight) if to_inputs else None

    def _layers(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split_with_sizes(self._sizes)
        return [part.view_as(like) for part, like in zip(parts, self._initial.values(), strict=True)]


def _hidden(layer: list[Tensor], x: Tensor) -> Tensor:
    return functional.linear(x, *layer).relu_() if layer else x


class Bottoms(nn.Module):
    def __init__(self, widths: Sequence[int], hidden: int, embedding: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.parties = nn.ModuleList(perceptron(width, hidden, embedding) for width in widths)

    def forward(self, x: Tensor) -> Tensor:
        blocks = torch.split(x, self.widths, dim=1)
        return torch.cat([bottom(block) for bottom, block in zip(self.parties, blocks, strict=True)], dim=1)


def _joined(widths: Sequence[int], hidden: int, embedding: int, spec: DataSpec, _: ModelOptions) -> Model:
    received = embedding * len(widths)
    return Model(Bottoms(widths, hidden, embedding), perceptron(received, hidden, spec.num_classes), received)


def architecture(widths: Sequence[int], options: SplitOptions) -> Architecture:
    build = partial(_joined, widths, options.hidden_dim, options.embedding_dim)
    return Architecture("SplitNN", build, ("vector",), "A perceptron for each party, and one above them")
