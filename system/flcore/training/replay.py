"""Which steps can be recorded once and replayed, which on a GPU removes nearly all of their cost.

A recording fixes addresses, shapes and every number that the host supplied. Steps that agree in all of those
share a `Program`.
"""

from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from flcore.training.buffers import distinct
from flcore.training.program import NotRecordableError, Program, Recorder
from flcore.training.samples import Chunk, Samples
from flcore.training.scratch import ScratchPool
from flcore.training.update import Operands, Rule, Update
from flcore.trees import Tree, leaves, map_leaves, tensors

_MOST_PROGRAMS = 32
_SCALARS = (bool, int, float, str, type(None))


class Replayer:
    """One lane's programs."""

    def __init__(self, record: Recorder, scratch: ScratchPool, tell: Callable[[str], None]) -> None:
        self._record, self._scratch, self._tell = record, scratch, tell
        self._programs: dict[Hashable, Program] = {}

    def run(
        self,
        rule: Rule,
        model: nn.Module,
        operands: Operands,
        data: Samples,
        batch_size: int,
        chunks: Iterable[Chunk],
        rate: float,
        read_only: Tree,
    ) -> Tensor | None:
        """Take a step on every batch and return the sum of the losses, unless the step must run plainly."""
        try:
            key = self._signature(rule, model, operands, data, batch_size)
            writable = self._writable(operands["inputs"], read_only)
        except NotRecordableError as reason:
            self._say(rule, reason)
            return None
        if (program := self._programs.get(key)) is None:
            modules = [leaf for leaf in leaves([model, operands]) if isinstance(leaf, nn.Module)]
            program = Program(
                Update(rule, model, operands),
                [self._scratch.anatomy(module) for module in modules],
                data,
                batch_size,
                self._record,
                lambda reason: self._say(rule, reason),
            )
            if len(self._programs) < _MOST_PROGRAMS:
                self._programs[key] = program
            else:  # Still a Program, so that the bits do not depend on what a lane happens to have recorded.
                program.give_up("its inputs keep changing in shape or value; pass numbers through `varying`")
        return program.run(operands, writable, chunks, rate)

    def _say(self, rule: Rule, reason: object) -> None:
        name = getattr(rule.function, "__name__", "a step")
        self._tell(f"`{name}` runs without CUDA graphs, which is slower, because {reason}.")

    def _signature(
        self, rule: Rule, model: nn.Module, operands: Operands, data: Samples, batch_size: int
    ) -> Hashable:
        """Everything that a recording would fix for good."""
        if not isinstance(rule.function, FunctionType) or "<locals>" in rule.function.__qualname__:
            raise NotRecordableError("it is not a top-level function that takes what varies from `inputs`")
        device, places = data.y.device, dict[int, int]()

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                if leaf.requires_grad:
                    raise NotRecordableError("one of its inputs asks for a gradient")
                if leaf.device != device:
                    raise NotRecordableError("one of its inputs is on the CPU; make it with `self.tensor`")
                return leaf.shape, leaf.stride(), leaf.dtype, places.setdefault(id(leaf), len(places))
            if isinstance(leaf, nn.Module):
                if not self._scratch.holds(leaf):
                    raise NotRecordableError("it uses a module that is not from `scratch_model` or `scratch`")
                anatomy = self._scratch.anatomy(leaf)
                return anatomy, anatomy.fingerprint()
            if not isinstance(leaf, _SCALARS):
                raise NotRecordableError(f"one of its inputs is a {type(leaf).__name__}")
            return type(leaf), leaf

        layout = data.stored.shape[1:] if data.lengths is None else None
        extra = None if data.extra is None else (data.extra.shape[1:], data.extra.dtype)
        structure = repr(map_leaves(lambda _: 0, operands["inputs"])), len(operands["anchor"])
        return rule, layout, extra, batch_size, structure, *map(describe, leaves([model, operands]))

    def _writable(self, inputs: Tree, read_only: Tree) -> list[Tensor]:
        """The inputs that are the client's own. Each gets a buffer, so none may be a view of another."""
        if not (given := distinct(inputs)):
            return []
        shared = set(map(_storage, tensors(read_only)))
        own = [tensor for tensor in given if tensor.numel() and _storage(tensor) not in shared]
        if len(set(map(_storage, own))) < len(own) or any(map(self._scratch.owns, own)):
            raise NotRecordableError("its inputs share memory with each other or with a model; clone them")
        return [tensor for tensor in own if tensor.is_contiguous() or all(tensor.stride())]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
