"""Tensors at fixed addresses, which stand in for a client's while recorded steps run."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager

import torch
from torch import Tensor

from flcore.trees import Tree, copy_all, tensors


def distinct(tree: Tree) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors(tree)}.values())


class Buffers:
    def __init__(self, like: Tree) -> None:
        self._buffers = [torch.empty_like(tensor) for tensor in distinct(like)]

    @contextmanager
    def standing_in(self, tree: Tree, writable: list[Tensor]) -> Iterator[None]:
        """Inside, `tree` holds the buffers. Afterwards `writable` have the values that those were left with.

        All of them are copied back, since a write through `.data` or by batch norm leaves no trace.
        """
        if not self._buffers:  # As in most methods, and a small client's time goes to Python.
            yield
            return
        given = distinct(tree)
        copy_all(self._buffers, given)
        buffer_of = dict(zip(map(id, given), self._buffers, strict=True))
        versions = [buffer._version for buffer in self._buffers]
        _swapped(tree, buffer_of)
        try:
            yield
        finally:
            _swapped(tree, dict(zip(map(id, self._buffers), given, strict=True)))
        copy_all(writable, [buffer_of[id(tensor)] for tensor in writable])
        # So that writing to a message or to stored state is refused, as it is without buffers.
        if written := [t for t, b, v in zip(given, self._buffers, versions, strict=True) if b._version != v]:
            torch.autograd.graph.increment_version(written)


def _swapped(tree: Tree, others: dict[int, Tensor]) -> Tree:
    """In place where that is possible, so that what a step adds to a list or dict reaches its caller."""
    if isinstance(tree, Tensor):
        return others.get(id(tree), tree)
    if isinstance(tree, Mapping):
        entries = tree if isinstance(tree, MutableMapping) else dict(tree)
        for key, child in entries.items():
            entries[key] = _swapped(child, others)
        return entries
    if isinstance(tree, list):
        tree[:] = [_swapped(child, others) for child in tree]
    elif isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(_swapped(child, others) for child in tree)
    return tree
