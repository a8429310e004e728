"""Tells the files that an earlier `onceward init` wrote from those that the user has edited since."""

import hashlib
import json
import shutil
from importlib.resources import files
from pathlib import Path

from onceward.errors import Refused

RECORD = "infra/onceward-init.json"

# Lines of the first release's files that fail with this one, and what replaces each.
_MENDS = {
    b"from onceward.serving.": b"from onceward.cloud_run.",
    b"from onceward.graphs import Graphs": b"from onceward.graphs.registry import Graphs",
    b'f"onceward @ {': b'f"onceward[google] @ {',
}


def fingerprint(content: bytes) -> str:
    """Line ends do not count, as Git on Windows changes them at checkout."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:32]


def mended(name: str, content: bytes) -> bytes:
    for old, new in _MENDS.items() if name.endswith(".py") else ():
        content = content.replace(old, new)
    return content


def write_whole(path: Path, content: bytes) -> None:
    """Half a file would be taken for the user's edit the next time, so it is written beside and moved."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    if path.exists():
        shutil.copymode(path, partial)
    partial.replace(path)


class Written:
    """The fingerprint of each file as `init` last wrote it, kept in the project."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / RECORD
        # The first release kept no record, so the package holds one for it.
        self._first = json.loads(files(__package__).joinpath("written_by_0.1.0.json").read_bytes())
        try:
            self._last = dict(json.loads(self._path.read_bytes())) if self._path.exists() else {}
        except (ValueError, TypeError):
            raise Refused(f"{RECORD} is not a JSON object: restore it, or delete it") from None

    def unedited(self, name: str, content: bytes) -> bool:
        return fingerprint(content) in (self._last.get(name), self._first.get(name))

    def add(self, name: str, content: bytes) -> None:
        self._last[name] = fingerprint(content)

    def save(self) -> None:
        write_whole(self._path, json.dumps(self._last, indent=2, sort_keys=True).encode() + b"\n")
