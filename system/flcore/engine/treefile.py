"""Named trees of tensors in one safetensors file, so that reading it cannot run code."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from flcore.errors import RunError, UsageError
from flcore.files import replacing
from flcore.trees import Tree, bytes_of

FORMAT_VERSION = 1

_TREE = "tree/"


class DamagedError(Exception):
    pass


def write(path: Path, trees: Mapping[str, Tree]) -> None:
    stored: dict[str, Tensor] = {}
    names: dict[int, str] = {}
    storages: set[int] = set()

    def encode(node: Tree) -> Any:
        if isinstance(node, Tensor):
            if id(node) not in names:
                names[id(node)] = str(len(names))
                address = node.untyped_storage().data_ptr()
                # safetensors refuses tensors that share memory.
                stored[names[id(node)]] = node.to("cpu", copy=address in storages)
                storages.add(address)
            return {"tensor": names[id(node)]}
        if isinstance(node, Mapping):
            return {"dict": [[encode(key), encode(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": list(map(encode, node))}
        return node

    metadata = {
        _TREE + name: json.dumps(encode(tree), default=lambda key: key.item()) for name, tree in trees.items()
    }
    checksum = _checksum(metadata, (stored[name] for name in sorted(stored)))
    with replacing(path) as draft:
        draft.touch()
        usual_mode = draft.stat().st_mode  # safetensors makes files that only their owner can read.
        try:
            save_file(stored, draft, metadata | {"format_version": str(FORMAT_VERSION), "crc32": checksum})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error
        with suppress(OSError):  # Some network file systems have no modes.
            draft.chmod(usual_mode)


def verified_names(path: Path) -> list[str]:
    """Reads the whole file."""
    with _opened(path) as file:
        metadata = file.metadata()
        if metadata["crc32"] != _checksum(metadata, map(file.get_tensor, sorted(file.keys()))):
            raise DamagedError(f"{path.name} does not match its checksum")
    return [name.removeprefix(_TREE) for name in metadata if name.startswith(_TREE)]


def read(path: Path, name: str) -> Tree:
    loaded: dict[str, Tensor] = {}

    def decode(node: Any) -> Tree:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "tensor":
            if content not in loaded:
                # Cloned, so that it is aligned in memory as it was and no longer holds the file open.
                loaded[content] = file.get_tensor(content).clone()
            return loaded[content]
        if kind == "dict":
            return {decode(key): decode(value) for key, value in content}
        return {"list": list, "tuple": tuple}[kind](map(decode, content))

    with _opened(path) as file:
        return decode(json.loads(file.metadata()[_TREE + name]))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            if int(file.metadata()["format_version"]) > FORMAT_VERSION:
                raise UsageError(
                    f"{path} was written by a newer flcore. Upgrade flcore, or start again with --fresh."
                )
            yield file
    except (SafetensorError, FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path.name}: {error}") from error
    except OSError as error:  # The file may well be whole, so the run must not be given up for it.
        raise RunError(f"Cannot read {path}: {error}. Mend that, and run the same command again.") from error


def _checksum(metadata: Mapping[str, str], tensors: Iterator[Tensor]) -> str:
    value = zlib.crc32(repr(sorted(item for item in metadata.items() if item[0].startswith(_TREE))).encode())
    for tensor in tensors:
        value = zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode(), value)
        value = zlib.crc32(bytes_of(tensor), value)
    return str(value)
