"""Every architecture at once: each edge is a softmax-weighted sum of all operations.

It computes what the plain sum does, with less work. The edges that leave a node share its ReLU and its two
normalised poolings; an operation's share is the scale of its last norm; and `none` is never computed.
"""

from collections.abc import Iterator
from functools import partial, reduce
from math import gcd
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from flcore.data.spec import DataSpec, Kind
from flcore.errors import UsageError
from flcore.models.base import Architecture, Model, ModelOptions
from flcore.models.darts.genotype import OPERATIONS, edge_count, kinds_in
from flcore.models.darts.operations import Norm, convolutions, has_weights, pooling
from flcore.models.darts.stack import Stack, Wiring
from flcore.models.layers.norm import BatchNorm2d

TABLES = "base.tables"
"""The name of a supernet's architecture parameters, which are indexed by kind of cell, edge and operation."""


class _BatchNorm(BatchNorm2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=False)

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        if x.numel() == self.num_features:
            return super().forward(x) * (1 if scale is None else scale.view(-1, 1, 1))
        return functional.batch_norm(x, self.running_mean, self.running_var, scale, training=self.training)


class _GroupNorm(nn.GroupNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(gcd(2, channels), channels, affine=False)

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return super().forward(x) * (1 if scale is None else scale.view(-1, 1, 1))


class _Scaled(nn.Module):
    def __init__(self, layers: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.layers, self.norm = layers, norm

    def forward(self, x: Tensor, scale: Tensor) -> Tensor:
        y: Tensor = self.norm(self.layers(x), scale)
        return y


class _Fan(nn.Module):
    """All the edges that leave one node."""

    def __init__(self, count: int, channels: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.channels = channels
        self.free = nn.ModuleDict(
            {
                name: nn.Sequential(pooling(name, stride), norm(channels))
                if "pool" in name
                else nn.Identity()
                for name in OPERATIONS[1:]
                if not has_weights(name, stride)
            }
        )
        self.edges = nn.ModuleList(
            nn.ModuleDict(
                {
                    name: _Scaled(convolutions(name, channels, stride, norm), norm(channels))
                    for name in OPERATIONS
                    if has_weights(name, stride)
                }
            )
            for _ in range(count)
        )

    def forward(self, x: Tensor, rows: list[Tensor]) -> Iterator[Tensor]:
        """Each edge's output, given its row of shares: `none`, the free operations, then the others."""
        rectified, free = x.relu(), [operation(x) for operation in self.free.values()]
        for edge, row in zip(self.edges, rows, strict=True):
            scales = row[1 + len(free) :, None].repeat(1, self.channels)
            terms = (each(rectified, scale) for each, scale in zip(edge.children(), scales, strict=True))
            total = reduce(Tensor.add_, terms)
            for y, share in zip(free, row[1 : 1 + len(free)], strict=True):
                total.addcmul_(y, share)
            yield total


class _MixedWiring(Wiring):
    def __init__(self, nodes: int, reduces: bool, channels: int, norm: Norm) -> None:
        super().__init__()
        self.nodes = nodes
        self.fans = nn.ModuleList(
            _Fan(len(self._targets(source)), channels, 2 if reduces and source < 2 else 1, norm)
            for source in range(nodes + 1)
        )

    def _targets(self, source: int) -> range:
        return range(max(2, source + 1), self.nodes + 2)

    def forward(self, inputs: list[Tensor], shares: Tensor) -> list[Tensor]:
        nodes, rows = dict(enumerate(inputs)), shares.unbind()
        for source, fan in enumerate(self.fans):
            targets = self._targets(source)
            outputs = fan(nodes[source], [rows[edge_count(target - 2) + source] for target in targets])
            for target, y in zip(targets, outputs, strict=True):
                nodes[target] = y.add_(nodes[target]) if target in nodes else y
        return list(nodes.values())[2:]


class Supernet(Stack):
    def __init__(self, cells: int, channels: int, nodes: int, spec: DataSpec, options: ModelOptions) -> None:
        norm = _BatchNorm if options.norm == "batch" else _GroupNorm

        def wiring(kind: str, channels: int) -> Wiring:
            return _MixedWiring(nodes, kind == "reduction", channels, norm)

        super().__init__(spec, options, cells, channels, norm, wiring)
        self.size = f"cells={cells}, channels={channels}, nodes={nodes}"
        self.tables = nn.Parameter(
            1e-3 * torch.randn(len(kinds_in(cells)), edge_count(nodes), len(OPERATIONS))
        )

    def forward(self, x: Tensor) -> Tensor:
        shares = dict(zip(kinds_in(len(self.cells)), self.tables.softmax(-1), strict=True))
        return self.features(x, [shares[kind] for kind in self.kinds])

    def __repr__(self) -> str:
        return f"Supernet({self.size})"  # Its layers would take thousands of lines.


def _build(cells: int, channels: int, nodes: int, spec: DataSpec, options: ModelOptions) -> Model:
    if spec.kind != "image":  # Refused here, because the usual remedy, another -m, does not apply.
        raise UsageError(
            f"The search is for image networks, but this is {spec.kind} data. Choose another -data or -algo."
        )
    return Supernet(cells, channels, nodes, spec, options).with_head(spec)


def supernet_architecture(cells: int, channels: int, nodes: int) -> Architecture:
    build = partial(_build, cells, channels, nodes)
    return Architecture("DARTS", build, get_args(Kind), "The supernet of the DARTS space")
