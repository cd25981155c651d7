"""Each client's samples as a run sees them, after `-fs`, `-ml` and the validation share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flcore.data.samples import SPLITS
from flcore.data.spec import DataSpec, FederatedData, Split
from flcore.data.stored import carved_in_groups
from flcore.training.streams import generator


@dataclass(frozen=True, eq=False)
class Shards:
    source: FederatedData
    few_shot: int = 0
    max_len: int | None = None
    validation_share: float = 0.0
    """Carved from the training samples; the same ones under every seed, so that repeats compare."""

    @cached_property
    def spec(self) -> DataSpec:
        spec = self.source.spec
        if spec.kind == "text" and self.max_len:
            return replace(spec, shape=(min(self.max_len, spec.shape[0]),))
        return spec

    def sizes(self, split: Split) -> np.ndarray:
        if split == "train" and self.few_shot:
            return self._few_shot_sizes
        if split == "test" or not self.validation_share:
            return self.source.sizes(split)
        if self._grouped_splits:
            return np.array([np.count_nonzero(each == SPLITS.index(split)) for each in self._grouped_splits])
        whole = self.source.sizes("train")
        return self._held_out(whole) if split == "validation" else whole - self._held_out(whole)

    def load(self, clients: Sequence[int], split: Split) -> tuple[np.ndarray, np.ndarray]:
        """The clients' samples and labels, one client after another."""
        xs, ys = zip(*(self._load_one(client, split) for client in clients), strict=True)
        if len(xs) == 1:
            return xs[0], ys[0]
        if self.spec.kind == "text":
            width = max(x.shape[1] for x in xs)
            xs = tuple(np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in xs)
        return np.concatenate(xs), np.concatenate(ys)

    @cached_property
    def _few_shot_sizes(self) -> np.ndarray:
        clients = range(self.source.num_clients)
        return np.array([len(self._kept(i, "train", self.source.labels(i, "train"))) for i in clients])

    @cached_property
    def _grouped_splits(self) -> list[np.ndarray] | None:
        return carved_in_groups(self.source, self.validation_share) if self.validation_share else None

    def _held_out(self, sizes: np.ndarray) -> np.ndarray:
        """At least one sample, unless that would leave none to train on."""
        return np.minimum(
            np.ceil(np.round(sizes * self.validation_share, 9)), np.maximum(sizes - 1, 0)
        ).astype(int)

    def _load_one(self, client: int, split: Split) -> tuple[np.ndarray, np.ndarray]:
        x, y = self.source.load(client, "train" if split != "test" and self.validation_share else split)
        if (split != "test" and self.validation_share) or (split == "train" and self.few_shot):
            kept = self._kept(client, split, y)
            x, y = x[kept], y[kept]
        return (x[:, : self.spec.shape[0]] if self.spec.kind == "text" else x), y

    def _kept(self, client: int, split: Split, labels: np.ndarray) -> np.ndarray:
        """The rows of the client's stored training samples that are in `split`."""
        rows = np.arange(len(labels))
        if self._grouped_splits:
            rows = rows[self._grouped_splits[client] == SPLITS.index(split)]
        elif self.validation_share:
            places = generator(("validation", client)).permutation(len(rows))
            rows = rows[(places < self._held_out(np.array(len(rows)))) == (split == "validation")]
        if split == "train" and self.few_shot:
            by_class = rows[np.argsort(labels[rows], kind="stable")]
            place_in_class = np.arange(len(rows)) - np.searchsorted(labels[by_class], labels[by_class])
            rows = np.sort(by_class[place_in_class < self.few_shot])
        return rows
