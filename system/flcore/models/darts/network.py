"""The network of one architecture."""

from functools import partial

from torch import Tensor, nn

from flcore.data.spec import DataSpec
from flcore.models.base import Architecture, Model, ModelOptions, Recipe
from flcore.models.darts.genotype import Cell, Genotype
from flcore.models.darts.operations import Norm, convolutions, has_weights, pooling
from flcore.models.darts.stack import Stack, Wiring
from flcore.models.layers.norm import normalisation


class _FixedWiring(Wiring):
    def __init__(self, cell: Cell, reduces: bool, channels: int, norm: Norm) -> None:
        super().__init__()
        self.nodes = len(cell)
        edges = [edge for node in cell for edge in node]
        self.sources = [edge.source for edge in edges]
        self.edges = nn.ModuleList(
            _operation(name, channels, 2 if reduces and source < 2 else 1, norm) for source, name in edges
        )

    def forward(self, inputs: list[Tensor], drop_path: float) -> list[Tensor]:
        nodes, terms = list(inputs), []
        for source, edge in zip(self.sources, self.edges, strict=True):
            y = edge(nodes[source])
            if drop_path and not isinstance(edge, nn.Identity):
                y = y * nn.functional.dropout(y.new_ones(len(y), 1, 1, 1), drop_path, self.training)
            terms.append(y)
            if len(terms) == 2:
                nodes.append(terms.pop() + terms.pop())
        return nodes[2:]


def _operation(name: str, channels: int, stride: int, norm: Norm) -> nn.Module:
    if has_weights(name, stride):
        return nn.Sequential(nn.ReLU(), convolutions(name, channels, stride, norm), norm(channels))
    return nn.Identity() if name == "skip_connect" else pooling(name, stride)


class Network(Stack):
    def __init__(self, genotype: Genotype, spec: DataSpec, options: ModelOptions) -> None:
        norm = partial(normalisation, options)

        def wiring(kind: str, channels: int) -> Wiring:
            return _FixedWiring(genotype.by_kind()[kind], kind == "reduction", channels, norm)

        super().__init__(spec, options, genotype.cells, genotype.channels, norm, wiring)
        self.genotype = genotype

    def forward(self, x: Tensor, drop_path: float = 0.0) -> Tensor:
        """In training, each sample loses each edge but the identities with probability `drop_path`."""
        return self.features(x, [drop_path] * len(self.cells))

    def __repr__(self) -> str:
        return f"Network({self.genotype})"  # Its layers would take hundreds of lines, and hide the wiring.


def _build(genotype: Genotype, spec: DataSpec, options: ModelOptions) -> Model:
    return Network(genotype, spec, options).with_head(spec)


def architecture_of(genotype: Genotype) -> Architecture:
    summary = f"{genotype.cells} DARTS cells, from {genotype.channels} channels"
    return Architecture(genotype.name, partial(_build, genotype), ("image",), summary, Recipe("sgd", 0.025))
