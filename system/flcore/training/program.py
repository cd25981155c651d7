"""One kind of training step, recorded with buffers of its own and replayed for one client after another.

The recorded code is the same `Update` that runs plainly elsewhere.
"""

import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from flcore.errors import RunError
from flcore.training.anatomy import Anatomy
from flcore.training.buffers import Buffers, Number
from flcore.training.samples import Batch, Chunk, Cut, Samples
from flcore.training.update import Operands, Update
from flcore.trees import leaves

_STEPS_A_RECORDING = 8  # Runs of equal batches are replayed up to this many at a time.
_ON_THE_HOST = "it draws random numbers, keeps count or assigns on the host, instead of writing in place"
_GRADIENTS = "gradients stay in `.grad` between steps; call `zero_grad()` last, or use `ops.gradients`"


class NotRecordableError(Exception):
    """The step needs the host, so a replay would not do what the code says."""


class Recorder(Protocol):
    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work` without running it, and return what runs it."""


class Stage:
    """Where recorded steps find their batches, one after another."""

    def __init__(self, data: Samples, batch_size: int) -> None:
        rows = data.chunk_rows(batch_size)
        is_text = data.lengths is not None
        self._rows = Batch(
            data.y.new_zeros(
                (rows, data.widest) if is_text else (rows, *data.stored.shape[1:]), dtype=data.input_dtype
            ),
            data.y.new_zeros(rows),
            None if data.extra is None else data.extra.new_zeros((rows, *data.extra.shape[1:])),
        )
        self._first_rows = torch.arange(batch_size, device=data.y.device)
        self._cursor = self._first_rows.clone()
        self.rate = data.y.new_zeros((), dtype=data.dtype).as_subclass(Number)
        self.total = data.y.new_zeros((), dtype=data.dtype)

    def fill(self, rows: Batch) -> None:
        for buffer, values in zip(self._rows, rows, strict=True):
            if buffer is not None and values is not None:
                buffer.as_strided(values.shape, buffer.stride()).copy_(values)  # Its first rows and tokens.
        self._cursor.copy_(self._first_rows)

    def take(self, cut: Cut) -> Batch:
        batch = cut.rows_of(self._rows, self._cursor[: cut.size])
        self._cursor += cut.size
        return batch


class Program:
    def __init__(
        self,
        update: Update,
        anatomies: list[Anatomy],
        stage: Stage,
        record: Recorder,
        tell: Callable[[object], None],
    ) -> None:
        self.update, self.anatomies, self.record, self.tell = update, anatomies, record, tell
        self.stage, self.buffers = stage, Buffers(update.operands)
        self.recordings: dict[tuple[Cut, int], Callable[[], None]] = {}
        self.warmed: set[Cut] = set()
        self.can_record = True
        self.attributes = [value for anatomy in anatomies for value in anatomy.attributes()]
        if self._has_gradients():
            self.give_up(_GRADIENTS)
        elif any(type(value) is Tensor for value in self.attributes):
            self.give_up("its model holds a tensor that is neither parameter nor buffer")
        if any(isinstance(p, nn.RNNBase) and p.dropout for anatomy in anatomies for p in anatomy.parts):
            self.give_up("the dropout inside cuDNN's recurrent layers ignores a new seed")

    def give_up(self, reason: object) -> None:
        self.can_record = False
        self.tell(reason)

    def run(self, operands: Operands, writable: list[Tensor], chunks: Iterable[Chunk], rate: float) -> Tensor:
        """Take a step on every batch, and return the sum of the losses."""
        self.update.reset()
        self.stage.rate.fill_(rate)
        self.stage.total.zero_()
        self.update.operands = operands
        with self.buffers.standing_in(operands, writable):
            for chunk in chunks:
                self.stage.fill(chunk.rows)
                for cut, run in itertools.groupby(chunk.cuts):
                    self._take(cut, len(list(run)))
        del self.update.operands  # Or every lane would keep its last client's tensors on the card.
        return self.stage.total

    def _take(self, cut: Cut, count: int) -> None:
        if cut not in self.warmed:
            self._warm_up(cut)
            count -= 1
        while count:
            # Texts come in too many widths for each to be recorded in several lengths of run.
            steps = min(count, _STEPS_A_RECORDING) if cut.width is None else 1
            if self.can_record and (cut, steps) not in self.recordings:
                self._record(cut, steps)
            if replay := self.recordings.get((cut, steps)):
                replay()
            else:
                self._steps(cut, steps)
            count -= steps

    def _steps(self, cut: Cut, count: int) -> None:
        for _ in range(count):
            self.stage.total += self.update(self.stage.take(cut), self.stage.rate)

    def _warm_up(self, cut: Cut) -> None:
        """Libraries set themselves up on first meeting a shape, which a recording must not include.

        It also shows what the step does on the host. A recording would really do that, with nothing computed.
        """
        before = self._host_state()
        self._steps(cut, 1)
        self.warmed.add(cut)
        if self.can_record and self._has_gradients():
            self.give_up(_GRADIENTS)
        if self.can_record and self._host_state() != before:
            self.give_up(_ON_THE_HOST)

    def _record(self, cut: Cut, steps: int) -> None:
        before = self._host_state()
        try:
            self.recordings[cut, steps] = self.record(lambda: self._steps(cut, steps))
        except NotRecordableError as reason:
            self.give_up(reason)
            for anatomy in self.anatomies:
                anatomy.module.zero_grad()
        if self._host_state() != before:
            raise RunError(
                "A training step changed its model or its inputs while it was recorded as a CUDA graph, and "
                "not when it ran plainly. Resume the run with --cuda-graphs False."
            )

    def _has_gradients(self) -> bool:
        return any(p.grad is not None for anatomy in self.anatomies for p in anatomy.parameters.values())

    def _host_state(self) -> "_HostState":
        numpy: Any = np.random.get_state()
        streams = [random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().numpy().tobytes()]
        inputs = leaves(self.update.operands["inputs"])
        places = [leaf.data_ptr() if isinstance(leaf, Tensor) else leaf for leaf in inputs]
        anew = [Anatomy(anatomy.module) for anatomy in self.anatomies]
        return _HostState(
            [streams, places, [anatomy.fingerprint() for anatomy in anew]],
            [inputs, anew, [anatomy.attributes() for anatomy in anew]],
        )


@dataclass
class _HostState:
    compared: list[Any]
    kept: list[Any] = field(compare=False)
    """So that no new object takes the id or the address of one of these."""
