"""Uploads in which an embedding table is only the rows that changed.

A client touches few rows of a large vocabulary. Sending and averaging just those is what makes text
models fast on a CPU. Methods need not know: a patched upload reads like any other weights.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_BLOCK = 1024  # Rows compared at a time, so that the temporary stays in the cache.


@dataclass(frozen=True)
class RowPatch:
    rows: Tensor
    values: Tensor
    nbytes: int
    """Of the whole table: traffic is counted as the method defines it, on any device."""

    @classmethod
    def between(cls, before: Tensor, after: Tensor) -> "RowPatch":
        # By their bits, so that the patch restores a zero's sign too.
        old, new = (table.detach().numpy().view(f"i{table.itemsize}") for table in (before, after))
        blocks = (slice(start, start + _BLOCK) for start in range(0, len(old), _BLOCK))
        changed = np.concatenate([(old[block] != new[block]).any(axis=1) for block in blocks])
        rows = torch.from_numpy(np.flatnonzero(changed))
        return cls(rows, after.detach().index_select(0, rows), after.nbytes)


class PatchedWeights(Mapping[str, Tensor]):
    """`entries` as plain weights, with each `RowPatch` laid over the table of that name in `base`."""

    def __init__(self, entries: Mapping[str, Tensor | RowPatch], base: Mapping[str, Tensor]) -> None:
        self.entries = entries
        self.base = base

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        return (
            self.base[name].index_copy(0, entry.rows, entry.values) if isinstance(entry, RowPatch) else entry
        )

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __or__(self, other: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {**other, **self}


def patched_tables(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tables that `weights` holds as patches, as they were before."""
    if not isinstance(weights, PatchedWeights):
        return {}
    return {
        name: weights.base[name] for name, entry in weights.entries.items() if isinstance(entry, RowPatch)
    }


def add_change(
    total: Tensor, weights: Mapping[str, Tensor], name: str, before: Tensor, factor: float
) -> None:
    """total += factor * (weights[name] - before), visiting only the changed rows where they are known."""
    if isinstance(weights, PatchedWeights) and patched_tables(weights).get(name) is before:
        patch = weights.entries[name]
        assert isinstance(patch, RowPatch)
        total.index_add_(0, patch.rows, before.index_select(0, patch.rows).sub_(patch.values).mul_(-factor))
    else:
        total.add_(weights[name] - before, alpha=factor)
