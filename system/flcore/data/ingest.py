"""Getting a source's samples into the store, reading its raw files only when they are new."""

import inspect
import json
from contextlib import suppress
from pathlib import Path

from flcore import __version__
from flcore.data.bundle import Bundle, digest_of, draft_folder, file_digest, intact_bundle
from flcore.data.downloads import fetch
from flcore.data.raw import MissingFileError, Raw
from flcore.data.samples import Say
from flcore.data.sources.registry import Reader, Source
from flcore.data.store import STORE, write_store
from flcore.errors import UsageError
from flcore.files import replacing

RAW_FOLDER = "rawdata"


class Receipt:
    """Remembers what some files were last turned into."""

    def __init__(self, data_dir: Path, key: object) -> None:
        self._path = data_dir / STORE / "receipts" / f"{digest_of(key)}.json"
        self.facts: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            self.facts = dict(json.loads(self._path.read_bytes()))

    def bundle(self) -> Bundle | None:
        return intact_bundle(self._path.parents[1] / self.facts["hash"]) if "hash" in self.facts else None

    def write(self, bundle: Bundle, **facts: str) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._path) as draft:
            draft.write_text(json.dumps({"hash": bundle.hash, **facts}), encoding="utf-8")


def ingest(source: Source, given: Path | None, data_dir: Path, say: Say) -> Bundle:
    """Without `given`: the `rawdata` folder, a system copy, what was read last time, or a download."""
    receipt = Receipt(data_dir, [source.name, source.options])
    home = data_dir / source.name / RAW_FOLDER
    if given is not None:
        if not given.exists():
            raise UsageError(f"--raw {given} does not exist.")
        return _read(source, given.absolute(), receipt, data_dir, say)
    if not source.files:
        return _read(source, None, receipt, data_dir, say)
    for folder in (home, *source.system_folders):
        if folder.is_dir() and any(folder.iterdir()):
            try:
                return _read(source, folder, receipt, data_dir, say)
            except MissingFileError:
                if not source.downloads:
                    raise
    if earlier := receipt.bundle():
        say(f"Reusing the {len(earlier['y']):,} samples that were read from {receipt.facts['raw']}.")
        return earlier
    _download(source, home, say)
    return _read(source, home, receipt, data_dir, say)


def _download(source: Source, home: Path, say: Say) -> None:
    remedy = f"in {home}, or name their folder or archive with `flcore data {source.name} --raw PATH`"
    if not source.downloads:
        raise UsageError(
            f"{source.name} cannot be downloaded automatically. Put its files {remedy}: {source.files}."
        )
    wanted = [download for download in source.downloads if not (home / download.file_name).is_file()]
    while wanted:
        say(f"Downloading {wanted[0].url}")
        try:
            fetch(wanted[0], home)
        except OSError as error:
            listed = "".join(f"\n  {download.file_name}  from {download.url}" for download in wanted)
            raise UsageError(
                f"Cannot download {wanted[0].file_name}: {error}. Put these files {remedy}:{listed}"
            ) from error
        del wanted[0]


def _code_version(read: Reader) -> str:
    """Editing a plugin's reader must not leave its old samples in use."""
    code = inspect.getsourcefile(getattr(read, "func", read))
    return file_digest(Path(code)) if code and Path(code).is_file() else ""


def _read(source: Source, root: Path | None, receipt: Receipt, data_dir: Path, say: Say) -> Bundle:
    assert source.read
    with draft_folder(data_dir / STORE) as scratch:
        raw = Raw(root, scratch, say)
        fingerprint = digest_of([raw.fingerprint(), __version__, _code_version(source.read)])
        # A reader without files may be reading anything, so only it can tell whether that has changed.
        if root and receipt.facts.get("fingerprint") == fingerprint and (store := receipt.bundle()):
            return store
        try:
            store = write_store(source.read(raw), data_dir)
        except MissingFileError as error:
            raise MissingFileError(f"{error} {source.name} needs {source.files}.") from error
        except UsageError as error:
            raise UsageError(raw.in_users_terms(str(error))) from error
    receipt.write(store, fingerprint=fingerprint, raw=str(root))
    return store
