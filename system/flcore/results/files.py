"""Where a run's files are, and the rules that keep any from being lost."""

import io
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from flcore.errors import UsageError
from flcore.files import replacing, writing_to

if TYPE_CHECKING:
    from torch import Tensor


class RunFiles:
    """`<name>.h5`, and beside it the folder `<name>/` with checkpoints, final weights and the log."""

    def __init__(self, result: Path) -> None:
        self.result = result
        self.folder = result.with_suffix("")
        self.checkpoints = self.folder / "checkpoints"
        self.weights = self.folder / "weights"
        self.exports = self.folder / "exports"
        self.log = self.folder / "run.log"

    def exist(self) -> bool:
        return self.result.exists() or self.folder.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed run leaves none behind."""
        results = self.result.parent
        lock = FileLock(results / ".locks" / self.result.name)
        try:
            (results / ".locks").mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=results).close()
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"Another run is writing {self.result}. Wait for it, or give this one another -go."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot write to {results}: {error.strerror}. Name another folder with --results-dir."
            ) from None
        try:
            for leftover in results.glob(".*.part"):
                if leftover.name.startswith(f".{self.result.name}."):
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def writing(self) -> AbstractContextManager[None]:
        return writing_to(self.result.parent)

    def move_aside(self) -> Path:
        previous = self.result.parent / "previous"
        previous.mkdir(exist_ok=True)
        place = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=previous))
        shutil.copymode(previous, place)
        for path in (self.result, self.folder):
            if path.exists():
                path.rename(place / path.name)
        return place

    def shelve(self, finished_at: int | None) -> None:
        """Before a run goes on: keep what it once ended with, and drop a half-written set of weights."""
        kept = RunFiles(self.folder / f"round-{finished_at}" / self.result.name)
        if finished_at is not None and self.weights.exists() and not kept.weights.exists():
            kept.folder.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.result, kept.result)
            if self.exports.exists():
                self.exports.rename(kept.exports)
            self.weights.rename(kept.weights)
        for folder in (self.weights, self.exports):
            shutil.rmtree(folder, ignore_errors=True)

    def save_export(self, name: str, text: str) -> None:
        with self.writing():
            self.exports.mkdir(parents=True, exist_ok=True)
            with replacing(self.exports / name) as draft:
                draft.write_text(text, encoding="utf-8")

    def weights_of(self, client: int | None) -> Path:
        return self.weights / ("global.pt" if client is None else f"client-{client}.pt")

    def save_weights(self, client: int | None, weights: "Mapping[str, Tensor]") -> None:
        import torch

        # Writing for itself, PyTorch would hide a full disk behind an error of its own.
        content = io.BytesIO()
        torch.save({name: tensor.cpu() for name, tensor in weights.items()}, content)
        with self.writing():
            self.weights.mkdir(parents=True, exist_ok=True)
            with replacing(self.weights_of(client)) as draft:
                draft.write_bytes(content.getbuffer())
