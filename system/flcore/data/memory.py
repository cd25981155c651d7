"""Clients that a Python caller already holds in memory."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from flcore.data.arrays import checked_labels, checked_samples, is_text
from flcore.data.partition import Partition
from flcore.data.samples import PIXEL_RANGES, SPLITS, kind_of, offsets_of
from flcore.data.settings import DEFAULT_TRAIN_SHARE
from flcore.data.spec import PADDING, DataSpec, FederatedData, Split
from flcore.data.splitting import held_out
from flcore.errors import UsageError

Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class MemoryData:
    name: str
    spec: DataSpec
    partition_hash: str
    partition: Partition
    x: np.ndarray
    y: np.ndarray

    @property
    def num_clients(self) -> int:
        return self.partition.num_clients

    def sizes(self, split: Split) -> np.ndarray:
        return self.partition.sizes(SPLITS.index(split))

    def load(self, client: int, split: Split) -> Pair:
        rows = self.partition.rows(client, SPLITS.index(split))
        x = self.x[rows]
        if self.spec.kind == "text":
            x = np.ascontiguousarray(x[:, : (x != PADDING).sum(axis=1).max(initial=1)])
        return x, self.y[rows]

    def labels(self, client: int, split: Split) -> np.ndarray:
        return self.y[self.partition.rows(client, SPLITS.index(split))]

    def files(self) -> dict[str, Path]:
        return {}

    def relocated(self, folder: Path) -> Self:
        return self


def from_clients(clients: Sequence[Any], name: str = "Custom", seed: int = 0) -> FederatedData:
    """One entry a client: a torch `Dataset` or an `(x, y)` pair, which is split 75/25 by the seed, or a
    mapping of `"train"`, `"test"` and optionally `"validation"` to those.

    Rows of integers are token ids padded with 0. A model sees uint8 images in -1..1, and floats as they are.
    """
    if isinstance(clients, Mapping | str) or not hasattr(clients, "__len__") or not len(clients):
        raise UsageError(
            "Give the clients as a list with one data set, (x, y) pair or mapping of splits each."
        )
    cells = [cell for client, entry in enumerate(clients) for cell in _splits(entry, client, seed)]
    filled = {place: cell for place, cell in enumerate(cells) if cell is not None and len(cell[1])}
    first = filled[0][0]
    for place, (x, _) in filled.items():
        if x.dtype != first.dtype or (x.shape[1:] != first.shape[1:] and not is_text(x)):
            raise UsageError(
                f"Client {place // len(SPLITS)} has {x.dtype} samples of shape {x.shape[1:]}, "
                f"and client 0 has {first.dtype} of shape {first.shape[1:]}. Give all clients the same form."
            )
    xs = [x for x, _ in filled.values()]
    y = np.concatenate([y for _, y in filled.values()])
    classes = max(2, int(y.max()) + 1)
    if is_text(first):
        width = max(x.shape[1] for x in xs)
        x = np.concatenate(
            [np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=PADDING) for x in xs]
        )
        spec = DataSpec("text", (width,), classes, vocab_size=int(x.max()) + 1)
    else:
        x = np.concatenate(xs)
        scale, offset = PIXEL_RANGES["signed"] if x.dtype == np.uint8 else (1.0, 0.0)
        spec = DataSpec(kind_of(x.shape[1:]), x.shape[1:], classes, scale=scale, offset=offset)
    offsets = offsets_of(np.array([0 if cell is None else len(cell[1]) for cell in cells]))
    x = np.ascontiguousarray(x)
    digest = hashlib.sha256(repr(spec).encode())
    for array in (offsets, x, y):
        digest.update(array.data)
    return MemoryData(name, spec, digest.hexdigest()[:16], Partition(np.arange(len(y)), offsets), x, y)


def _splits(entry: Any, client: int, seed: int) -> list[Pair | None]:
    where = f"Client {client}"
    if isinstance(entry, Mapping):
        if not {"train", "test"} <= set(entry) <= set(SPLITS):
            raise UsageError(
                f"{where} has the keys {list(entry)}; it needs 'train', 'test' and at most 'validation'."
            )
        pairs = {split: _pair(part, f"{where} ({split})") for split, part in entry.items()}
        if not len(pairs["train"][1]) or not len(pairs["test"][1]):
            raise UsageError(f"{where} needs at least one training sample and one test sample.")
        return [pairs.get(split) for split in SPLITS]
    x, y = _pair(entry, where)
    if len(y) < 2:
        raise UsageError(f"{where} has {len(y)} samples and needs at least 2, to train and to test.")
    keys = np.random.default_rng([seed, client]).permutation(len(y))
    test = held_out(np.zeros(len(y), np.int64), keys, DEFAULT_TRAIN_SHARE)
    return [(x[~test], y[~test]), None, (x[test], y[test])]


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _pair(entry: Any, where: str) -> Pair:
    try:
        if isinstance(entry, tuple | list) and len(entry) == 2 and not isinstance(entry[0], tuple):
            x, y = map(_array, entry)
        else:
            items = (
                [entry[index] for index in range(len(entry))] if hasattr(entry, "__len__") else list(entry)
            )
            x = _stacked([_array(sample) for sample, _ in items])
            y = np.array([_array(label) for _, label in items])
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{where} is neither an (x, y) pair nor a data set of such pairs: {error}"
        ) from error
    x = checked_samples(x, where)
    y = checked_labels(y, len(x), where)
    if y.dtype != np.int64 or (y < 0).any():
        raise UsageError(f"{where}: labels must be class numbers from 0, not {min(y.tolist())!r}.")
    return x, y


def _stacked(samples: list[np.ndarray]) -> np.ndarray:
    """Texts may differ in length."""
    if samples and all(is_text(sample[None]) for sample in samples):
        width = max(map(len, samples))
        samples = [np.pad(sample, (0, width - len(sample)), constant_values=PADDING) for sample in samples]
    return np.array(samples)
