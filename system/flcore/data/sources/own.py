"""The user's own data: tables, folders of images, `.npz` arrays and LEAF JSON."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from flcore.data import columns
from flcore.data.arrays import checked_labels, checked_samples, is_text
from flcore.data.cells import column_key
from flcore.data.images import Shape, decoded
from flcore.data.raw import Raw
from flcore.data.reading import reading
from flcore.data.samples import Samples, Texts, first_few, numbered
from flcore.data.settings import flag
from flcore.data.sources.leaf import own_leaf
from flcore.data.sources.registry import DATASETS, Source
from flcore.data.tables import TABLE_PATTERNS, Table, read_table
from flcore.data.text import tokenize
from flcore.errors import UsageError
from flcore.names import unknown_name

IMAGE_PATTERNS = ("*.jpg", "*.jpeg", "*.png", "*.bmp", "*.gif", "*.ppm", "*.pgm", "*.tif", "*.tiff", "*.webp")
SPLIT_NAMES = ("train", "val", "valid", "validation", "test")
USUAL_SIDE, LARGEST_KEPT_SIDE, LARGEST_SIDE = 64, 128, 1024
ARRAY_ROLES = {"x": "x", "data": "x", "images": "x", "y": "y", "labels": "y", "target": "y"}


@dataclass(frozen=True)
class Layout:
    """How to read the files. Each field is a flag of `flcore data`."""

    label: str | None = None
    client: str | None = None
    group: str | None = None
    text: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    no_header: bool = False
    decimal: str | None = None
    image_size: int | None = None

    def allow_only(self, what: str, *allowed: str) -> None:
        for name, value in vars(self).items():
            if value not in (None, (), []) and value is not False and name not in allowed:
                raise UsageError(f"{flag(name)} does not apply to {what}. Leave it out.")


def own_source(name: str, layout: Layout) -> Source:
    read = partial(_read, name, layout)
    return Source(
        name, "your own data", read, "a table, images, .npz arrays or LEAF JSON", options=repr(layout)
    )


def _read(name: str, layout: Layout, raw: Raw) -> Samples:
    if layout.label:
        layout.allow_only("a table", *(set(vars(layout)) - {"image_size"}))
        alone = raw.single_file()
        return _tables([alone] if alone else raw.all(*TABLE_PATTERNS), layout, raw)
    kinds = {
        "images": IMAGE_PATTERNS,
        ".npz arrays": ("*.npz",),
        "LEAF JSON": ("*.json",),
        "tables": TABLE_PATTERNS,
    }
    # Notes and annotations lie among the data, so the commonest kind of file decides.
    kind, paths = max(
        ((kind, raw.matching(*patterns)) for kind, patterns in kinds.items()), key=lambda each: len(each[1])
    )
    if not paths or kind == "tables":
        found = (
            "a table needs --label COLUMN" if paths else "it is not a table, images, .npz arrays or LEAF JSON"
        )
        raise UsageError(
            f"Cannot read {raw.root} as your own data: {found}. "
            f"If you meant a built-in data set: {unknown_name('data set', name, DATASETS.names())}"
        )
    layout.allow_only(kind, "client", *["image_size"] * (kind == "images"))
    if kind == "images":
        return _image_folders(paths, layout.image_size, raw)
    return own_leaf(raw) if kind == "LEAF JSON" else _arrays(paths, layout.client)


def _with_split(samples: Samples, splits: Sequence[str]) -> Samples:
    """Data that comes as training and test files stays divided that way."""
    is_test = np.array([split == "test" for split in splits])
    if is_test.any() and not is_test.all():
        samples.is_test, samples.keep_split = is_test, True
    return samples


def _tables(paths: list[Path], layout: Layout, raw: Raw) -> Samples:
    assert layout.label
    table = read_table(paths, None if layout.no_header else layout.label)

    def spelt(*names: str) -> list[str]:
        return [table.names[table.find(name)] for name in names]

    by_file = len(paths) > 1 and layout.client == "file" and "file" not in map(column_key, table.names)
    (label,), texts, categorical = spelt(layout.label), spelt(*layout.text), spelt(*layout.categorical)
    client = spelt(layout.client) if layout.client and not by_file else []
    roles = Counter([label, *client, *texts, *spelt(*layout.ignore)])
    if twice := [name for name, count in roles.items() if count > 1]:
        raise UsageError(f"Column {twice[0]!r} is named twice among --label, --client, --text and --ignore.")
    group = _group_column(table, layout.group, {label, *client, *texts, *categorical})
    taken = {*roles} if group in categorical else {*roles, group}
    # Sorted, so that the order of the columns in the file does not matter.
    others = sorted((name for name in table.names if name not in taken), key=column_key)
    decimal = layout.decimal or columns.decimal_mark(table, others)
    y, classes = columns.labels(table, label, decimal, raw.say, any_value=label in categorical)
    raw.say(f"Classes: {first_few(classes)}")
    if texts:
        _refuse_features_beside_text(table, others, categorical, decimal, raw)
        joined = [" ".join(cells) for cells in zip(*map(table.__getitem__, texts), strict=True)]
        samples = Samples(tokenize(joined), y, classes)
    else:
        if not (found := columns.usable(table, others, categorical, decimal, raw.say)):
            raise UsageError(
                f"{paths[0]} has no column of numbers or categories. Name a column of text with --text."
            )
        x, features = columns.features(found)
        samples = Samples(x, y, classes, features=features)

    if group:
        raw.say(f"Rows with the same {group} stay in one split (see --group).")
        samples.groups = columns.groups(table, group)
    stems = {path: path.name.split(".")[0] for path in paths}
    files = [stems[path] for path, _ in table.places]
    if by_file:
        samples.columns, samples.client_column = {"file": np.array(files)}, "file"
    elif client:
        names = columns.clients(table, client[0], raw.say, as_written=client[0] in categorical)
        samples.columns, samples.client_column = {client[0]: names}, client[0]
    return _with_split(samples, [name.lower() for name in files])


def _group_column(table: Table, given: str | None, taken: set[str]) -> str | None:
    """A model that is tested on a patient whom it was trained on looks better than it is."""
    if given:
        return None if given.casefold() == "none" else table.names[table.find(given)]
    found = [name for name in table.names if name not in taken and columns.repeats_ids(table, name)]
    if len(found) > 1:
        raise UsageError(
            f"Ids come more than once in the columns {first_few(found)}. Name the one whose rows must not be "
            "both trained and tested on with --group COLUMN, or give --group none."
        )
    return found[0] if found else None


def _refuse_features_beside_text(
    table: Table, others: list[str], categorical: list[str], decimal: str, raw: Raw
) -> None:
    if names := [
        each["name"] for _, each in columns.usable(table, others, categorical, decimal, lambda text: None)
    ]:
        raise UsageError(
            f"No model takes text together with numbers or categories, as in {first_few(names)}. "
            "To use those, leave out --text. To read them as words, give each as another --text. "
            f"To use the text alone, add {shlex.join(word for name in names for word in ('--ignore', name))}"
        )
    if others:
        raw.say(f"Left out, since a sample is its --text alone: {first_few(others)}")


def _image_folders(paths: list[Path], side: int | None, raw: Raw) -> Samples:
    if side is not None and not 4 <= side <= LARGEST_SIDE:
        raise UsageError(f"--image-size must be from 4 to {LARGEST_SIDE}, not {side}.")
    top = os.path.commonpath([path.parent for path in paths])
    folders = [path.parent.relative_to(top).parts for path in paths]
    levels = [[name for name in parts if name.lower() not in SPLIT_NAMES] for parts in folders]
    depth = Counter(map(len, levels)).most_common(1)[0][0]
    for path, names in zip(paths, levels, strict=True):
        if len(names) != depth or depth not in (1, 2):
            raise UsageError(
                f"{path} does not fit: arrange all images as class/image or all as client/class/image."
            )
    if ignored := sorted(set(raw.matching("*")) - set(paths)):
        raw.say(f"Left out {len(ignored):,} files that are not images, such as {ignored[0].name}.")
    shape = _image_shape(paths, side)
    samples = Samples(decoded(paths, shape), *numbered([names[-1] for names in levels]))
    if depth == 2:
        samples.columns, samples.client_column = (
            {"client": np.array([names[0] for names in levels])},
            "client",
        )
    return _with_split(samples, ["test" * ("test" in map(str.lower, parts)) for parts in folders])


def _image_shape(paths: list[Path], side: int | None) -> Shape:
    """Grey only if every image is; small images of one size keep it."""
    from PIL import Image

    sizes, channels = set(), 1
    for path in paths:
        with reading(path), Image.open(path) as image:
            sizes.add(image.size)
            channels = max(channels, 1 if image.mode.startswith(("1", "L", "I")) else 3)
    width, height = next(iter(sizes))
    if side or len(sizes) > 1 or max(width, height) > LARGEST_KEPT_SIDE:
        height = width = side or USUAL_SIDE
    return channels, height, width


def _named_arrays(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """A file's arrays by split and then by role: `x_train`, `train_images` and `X` are all an `x`."""
    splits: dict[str, dict[str, np.ndarray]] = {}
    with reading(path), np.load(path, allow_pickle=False) as file:
        for key in file.files:
            words = re.split(r"[\W_]+", key.lower())
            split = next((word for word in words if word in SPLIT_NAMES), "")
            role = "".join(word for word in words if word != split)
            splits.setdefault(split, {})[ARRAY_ROLES.get(role, role)] = file[key]
        keys = ", ".join(file.files)
    used = {
        split or path.stem.lower(): arrays
        for split, arrays in sorted(splits.items())
        if {"x", "y"} & set(arrays)
    }
    if not used or any(not {"x", "y"} <= set(arrays) for arrays in used.values()):
        raise UsageError(
            f"{path} needs arrays x and y, or x_train, y_train, x_test and y_test. It has: {keys}."
        )
    return used


def _arrays(paths: list[Path], client: str | None) -> Samples:
    xs, ys, owners, splits = [], [], [], []
    for path in paths:
        for split, arrays in _named_arrays(path).items():
            xs.append(checked_samples(arrays["x"], str(path)))
            ys.append(checked_labels(arrays["y"], len(xs[-1]), str(path)))
            splits += [split] * len(ys[-1])
            key = column_key(client or "client")
            if key in arrays or key == "file":
                owners.append(
                    checked_labels(arrays.get(key, [path.stem] * len(ys[-1])), len(ys[-1]), f"{path} ({key})")
                )
            elif client:
                raise UsageError(f"{path}: {unknown_name('array', client, arrays)}")
    if len({(x.dtype, x.shape[1:]) for x in xs}) > 1:
        raise UsageError(
            f"The x arrays in {paths[0].parent} differ in type or shape. Give them all the same form."
        )
    x = Texts.from_padded(np.concatenate(xs)) if is_text(xs[0]) else iter(xs)
    samples = Samples(x, *numbered(np.concatenate(ys)))
    if owners:
        samples.columns, samples.client_column = {key: np.concatenate(owners)}, key
    return _with_split(samples, splits)
