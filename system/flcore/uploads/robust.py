"""Stand-ins for the mean that a minority of clients cannot drag far. Every upload counts the same."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from flcore import ops
from flcore.ops import Weights
from flcore.simulation.population import share_of


def trimmed_mean(many: Sequence[Weights], cut: int) -> dict[str, Tensor]:
    """Of each coordinate, without its `cut` smallest and `cut` largest values (Yin et al., 2018)."""

    def middle(name: str) -> Tensor:
        ordered = torch.stack([each[name] for each in many], -1).sort().values[..., cut : len(many) - cut]
        return ordered.mean(-1) if ordered.is_floating_point() else ordered.amax(-1)

    return {name: middle(name) for name in many[0]}


def median(many: Sequence[Weights]) -> dict[str, Tensor]:
    return trimmed_mean(many, (len(many) - 1) // 2)


def suits_krum(count: int, tolerated_share: float) -> bool:
    return count >= 2 * share_of(count, tolerated_share) + 3


def krum(many: Sequence[Weights], compared: Iterable[str], faulty: int, chosen: int) -> dict[str, Tensor]:
    """The mean of the `chosen` that lie closest to their n - f - 2 neighbours (Blanchard et al., 2017)."""
    # By subtraction: one huge upload would round the others' distances away in a matrix of products.
    count = len(many)
    tables = (torch.stack([each[name].reshape(-1) for each in many]) for name in compared)
    # mps has no pdist.
    pairs = torch.stack([torch.pdist(rows.cpu() if rows.is_mps else rows).square() for rows in tables]).sum(0)
    above = torch.triu_indices(count, count, 1, device=pairs.device)
    distances = pairs.new_zeros(count, count).index_put_((above[0], above[1]), pairs)
    scores = (distances + distances.T).sort().values[:, 1 : count - faulty - 1].sum(1)
    return ops.mean(many[place] for place in sorted(scores.argsort(stable=True)[:chosen].tolist()))


def clipped_mean(many: Iterable[Weights], origin: Weights, bound: float) -> dict[str, Tensor] | None:
    """Each upload is first drawn to within `bound` of `origin` (Sun et al., 2019). They stream by."""
    mean = ops.Mean()
    for each in many:
        mean.add({**each, **ops.bounded({name: each[name] - origin[name] for name in origin}, bound)})
    return ops.add(mean.result(), origin) if mean.total else None
