"""Fetching a publisher's file."""

from dataclasses import dataclass
from pathlib import Path

from flcore.data.bundle import file_digest
from flcore.files import replacing

# A machine without a network is told at once, while a long transfer outlasts a stall.
SECONDS_TO_CONNECT, SECONDS_OF_SILENCE = 8, 120


@dataclass(frozen=True)
class Download:
    url: str
    md5: str | None = None
    name: str = ""
    """The file's name, where the address does not end in it."""

    @property
    def file_name(self) -> str:
        return self.name or self.url.rsplit("/", 1)[-1]


def fetch(download: Download, folder: Path) -> None:
    """Raises OSError if the file does not arrive whole; nothing is left behind then."""
    import requests
    from tqdm import tqdm

    patience = (SECONDS_TO_CONNECT, SECONDS_OF_SILENCE)
    as_stored = {"Accept-Encoding": "identity"}
    with requests.get(download.url, headers=as_stored, stream=True, timeout=patience) as response:
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise OSError("the server sent a web page in place of the file")
        size = int(response.headers.get("Content-Length", 0)) or None
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / download.file_name) as draft:
            bar = tqdm(
                desc=download.file_name, total=size, unit="B", unit_scale=True, leave=False, disable=None
            )
            with draft.open("wb") as file, bar:
                for block in response.iter_content(1 << 20):
                    bar.update(file.write(block))
            if download.md5 and file_digest(draft, "md5") != download.md5:
                raise OSError(f"its MD5 checksum is not {download.md5}")
