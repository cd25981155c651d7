"""Training steps recorded once and replayed, which on a GPU removes nearly all of their cost.

A recording is bound to addresses. So each distinct step gets a `Program` with buffers of its own: a
client's tensors are copied in, the steps are replayed, and whatever they wrote is copied back. The
recorded code is the same `Update` that runs plainly elsewhere.
"""

import itertools
import random
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from flcore.training.samples import Batch, Chunk, Cut, Samples
from flcore.training.scratch import ScratchPool
from flcore.training.update import Operands, Rule, Update
from flcore.trees import copy_all, leaves, map_leaves, map_tensors, tensors

_MOST_PROGRAMS = 32
_STEPS_A_RECORDING = 8  # Runs of equal batches are replayed up to this many at a time.
_SCALARS = (bool, int, float, str, type(None))


class NotRecordableError(Exception):
    """The step needs the host, so a replay would not do what the code says."""


class Recorder(Protocol):
    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work` without running it, and return what runs it."""


class Replayer:
    """One lane's programs."""

    def __init__(self, record: Recorder, scratch: ScratchPool, tell: Callable[[str], None]) -> None:
        self.record, self.scratch, self.tell = record, scratch, tell
        self.programs: dict[Hashable, Program] = {}

    def program(
        self, rule: Rule, model: nn.Module, operands: Operands, data: Samples, batch_size: int
    ) -> "Program":
        try:
            key = self._signature(rule, model, operands, data, batch_size)
            if key not in self.programs and len(self.programs) >= _MOST_PROGRAMS:
                raise NotRecordableError(
                    "its inputs keep changing in shape or value; pass numbers through `varying`"
                )
        except NotRecordableError as reason:
            # Still a Program, so that the bits do not depend on what happens to be recorded.
            program = Program(self, rule, model, operands, data, batch_size)
            program.give_up(reason)
            return program
        if key not in self.programs:
            self.programs[key] = Program(self, rule, model, operands, data, batch_size)
        return self.programs[key]

    def _signature(
        self, rule: Rule, model: nn.Module, operands: Operands, data: Samples, batch_size: int
    ) -> Hashable:
        """Everything that a recording would fix for good."""
        if not isinstance(rule.function, FunctionType) or "<locals>" in rule.function.__qualname__:
            raise NotRecordableError("it is not a top-level function that takes what varies from `inputs`")

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                if leaf.requires_grad:
                    raise NotRecordableError("one of its inputs asks for a gradient")
                return leaf.shape, leaf.stride(), leaf.dtype
            if isinstance(leaf, nn.Module):
                if not self.scratch.holds(leaf):
                    raise NotRecordableError("it uses a module that is not from `scratch_model` or `scratch`")
                anatomy = self.scratch.anatomy(leaf)
                return anatomy, anatomy.fingerprint()
            if not isinstance(leaf, _SCALARS):
                raise NotRecordableError(f"one of its inputs is a {type(leaf).__name__}")
            return type(leaf), leaf

        layout = data.stored.shape[1:] if data.lengths is None else None
        extra = None if data.extra is None else (data.extra.shape[1:], data.extra.dtype)
        structure = repr(map_leaves(lambda _: 0, operands["inputs"])), len(operands["anchor"])
        return rule, layout, extra, batch_size, structure, *map(describe, leaves([model, operands]))


class Program:
    def __init__(
        self,
        owner: Replayer,
        rule: Rule,
        model: nn.Module,
        operands: Operands,
        data: Samples,
        batch_size: int,
    ) -> None:
        self.owner = owner
        own = map_tensors(lambda t: t if t.requires_grad else torch.empty_like(t), operands)
        self.update = Update(rule, model, own)
        self.operands = tensors(own)
        self.written: set[int] = set()
        self.rate, self.total = (data.y.new_zeros((), dtype=data.dtype) for _ in range(2))
        rows = data.chunk_rows(batch_size)
        is_text = data.lengths is not None
        self.staged = Batch(
            data.y.new_zeros(
                (rows, data.widest) if is_text else (rows, *data.stored.shape[1:]), dtype=data.input_dtype
            ),
            data.y.new_zeros(rows),
            None if data.extra is None else data.extra.new_zeros((rows, *data.extra.shape[1:])),
        )
        self.first_rows = torch.arange(batch_size, device=data.y.device)
        self.cursor = self.first_rows.clone()
        self.recordings: dict[tuple[Cut, int], Callable[[], None]] = {}
        self.warmed: set[Cut] = set()
        self.can_record = True
        modules = [leaf for leaf in leaves([model, operands]) if isinstance(leaf, nn.Module)]
        self.anatomies = [owner.scratch.anatomy(module) for module in modules]
        self.attributes = [value for anatomy in self.anatomies for value in anatomy.attributes()]
        if any(type(value) is Tensor for value in self.attributes):
            self.give_up(NotRecordableError("its model holds a tensor that is neither parameter nor buffer"))
        if any(isinstance(p, nn.RNNBase) and p.dropout for anatomy in self.anatomies for p in anatomy.parts):
            self.give_up(NotRecordableError("the dropout inside cuDNN's recurrent layers ignores a new seed"))

    def give_up(self, reason: Exception) -> None:
        self.can_record = False
        name = getattr(self.update.rule.function, "__name__", "a step")
        self.owner.tell(f"`{name}` runs without CUDA graphs, which is slower, because {reason}.")

    def run(self, operands: Operands, chunks: Iterable[Chunk], rate: float) -> Tensor:
        """Take a step on every batch, and return the sum of the losses."""
        given = tensors(operands)
        copy_all(self.operands, given)
        versions = [tensor._version for tensor in self.operands]
        self.update.reset()
        self.rate.fill_(rate)
        self.total.zero_()
        for chunk in chunks:
            self._stage(chunk.rows)
            for cut, run in itertools.groupby(chunk.cuts):
                self._take(cut, len(list(run)))
        # A replay leaves version counters alone, so remember what the plain first step wrote to.
        self.written |= {i for i, tensor in enumerate(self.operands) if tensor._version != versions[i]}
        copy_all([given[i] for i in self.written], [self.operands[i] for i in self.written])
        return self.total

    def _stage(self, rows: Batch) -> None:
        for buffer, values in zip(self.staged, rows, strict=True):
            if buffer is not None and values is not None:
                buffer.as_strided(values.shape, buffer.stride()).copy_(values)  # Its first rows and tokens.
        self.cursor.copy_(self.first_rows)

    def _take(self, cut: Cut, count: int) -> None:
        while count:
            # Libraries set themselves up on first meeting a shape, which a recording must not include.
            # Texts come in too many widths for each to be recorded in several lengths of run.
            steps = min(count, _STEPS_A_RECORDING) if cut in self.warmed and cut.width is None else 1
            if self.can_record and cut in self.warmed and (cut, steps) not in self.recordings:
                self._record(cut, steps)
            if replay := self.recordings.get((cut, steps)):
                replay()
            else:
                self._steps(cut, steps)
                self.warmed.add(cut)
            count -= steps

    def _steps(self, cut: Cut, count: int) -> None:
        for _ in range(count):
            self.total += self.update(cut.rows_of(self.staged, self.cursor[: cut.size]), self.rate)
            self.cursor += cut.size

    def _record(self, cut: Cut, steps: int) -> None:
        before = self._host_state()
        try:
            replay = self.owner.record(lambda: self._steps(cut, steps))
            if self._host_state() != before:
                raise NotRecordableError("it draws random numbers or keeps count on the host")
        except NotRecordableError as reason:
            self.give_up(reason)
        else:
            self.recordings[cut, steps] = replay

    def _host_state(self) -> list[Any]:
        numpy: Any = np.random.get_state()
        streams = [random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().numpy().tobytes()]
        return [*streams, *(anatomy.fingerprint() for anatomy in self.anatomies)]
