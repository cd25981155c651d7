"""The parties' bottom models and the server's top model, as one network that they each hold a piece of."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from flcore.api import DataSpec, Model, Weights
from flcore.models import Architecture, ModelOptions
from flcore.vertical.settings import SplitOptions

TOP = "head."


def bottom_of(party: int) -> str:
    return f"base.parties.{party}."


def piece(weights: Weights, prefix: str) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights.items() if name.startswith(prefix)}


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    if not hidden:
        return nn.Sequential(nn.Linear(inputs, outputs))
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def forward(weights: Weights, x: Tensor) -> Tensor:
    """The `perceptron` with these weights. Loading them into a module would cost as much as a small step."""
    *hidden, weight, bias = weights.values()
    return functional.linear(functional.linear(x, *hidden).relu_() if hidden else x, weight, bias)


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
