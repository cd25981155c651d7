"""Writing a partition in PFLlib's layout."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from flcore.data.bundle import draft_folder
from flcore.data.pfllib import CHARACTERS, CONFIG, SIDES, as_floats, is_pfllib_folder, read_config
from flcore.data.prepared import PARTITION, PreparedData
from flcore.data.samples import SPLITS, Say
from flcore.data.spec import PADDING
from flcore.data.summary import label_counts
from flcore.errors import UsageError

MOST_CLIENTS_EXPORTED = 100_000


def export_folder(data: PreparedData, folder: Path, say: Say) -> None:
    """Validation samples go back among the training samples, since PFLlib has no place for them."""
    if read_config(folder).get("partition_hash") == data.partition_hash:
        say(f"{folder} already holds this partition.")
        return
    if is_pfllib_folder(folder) or any(any((folder / part).glob("*")) for part in (*SIDES, PARTITION)):
        raise UsageError(f"{folder} already holds other data. Give --export-pfllib a new folder.")
    if data.num_clients > MOST_CLIENTS_EXPORTED:
        raise UsageError(
            f"PFLlib's layout takes two files a client, and {data.name} has {data.num_clients:,} clients. "
            f"Export a partition of at most {MOST_CLIENTS_EXPORTED:,}."
        )
    spec, settings = data.spec, data.settings
    is_characters = spec.kind == "text" and (spec.num_classes, spec.vocab_size) == (
        CHARACTERS,
        CHARACTERS + 1,
    )
    held: list[dict[int, int]] = [{} for _ in range(data.num_clients)]
    for client, _split, label, count in label_counts(data, data.num_clients).tolist():
        held[client][label] = held[client].get(label, 0) + count
    config = {
        "num_clients": data.num_clients,
        "num_classes": spec.num_classes,
        "non_iid": settings.partition != "iid",
        "balance": bool(settings.balance),
        "partition": settings.partition,
        "Size of samples for labels in clients": [sorted(counts.items()) for counts in held],
        "alpha": settings.alpha,
        "batch_size": 10,
        "vocab_size": spec.vocab_size,
        "characters": is_characters,
        "partition_hash": data.partition_hash,
    }
    with draft_folder(folder) as draft:
        for side, splits in zip(SIDES, (SPLITS[:2], SPLITS[2:]), strict=True):
            (draft / side).mkdir()
            for client in range(data.num_clients):
                xs, ys = zip(*(data.load(client, split) for split in splits), strict=True)
                x = np.concatenate([_exported(x, data, is_characters) for x in xs])
                content: Any = {"x": x, "y": np.concatenate(ys)}
                np.savez_compressed(draft / side / f"{client}.npz", data=content)
        (draft / CONFIG).write_text(json.dumps(config), encoding="utf-8")
        for name in (*SIDES, CONFIG):
            (draft / name).replace(folder / name)
    say(f"Wrote PFLlib's layout to {folder}.")
    if spec.kind == "text":
        word, size = ("Shakespeare", CHARACTERS) if is_characters else ("News", spec.vocab_size)
        say(f"PFLlib needs {word!r} in that folder's name, and -vs {size}.")


def _exported(x: np.ndarray, data: PreparedData, is_characters: bool) -> np.ndarray:
    if data.spec.kind != "text":
        return as_floats(x, data.spec.scale, data.spec.offset)
    width = data.spec.shape[0]
    ids = np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=PADDING)
    if is_characters:
        return ids - 1
    # PFLlib's models read the last position, so they need the padded length, which its generator writes too.
    pairs = np.full((len(ids), 2), width, object)
    pairs[:, 0] = np.fromiter(ids.tolist(), object, len(ids))
    return pairs
