"""Writes the deployment's files into a user's project, with the installed Onceward as a wheel."""

import base64
import hashlib
import io
import os
import zipfile
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal

from onceward.errors import Refused
from onceward.graphs.registry import CONFIG

Outcome = Literal["written", "same", "differs"]

VENDOR = "infra/vendor"
_PACKAGE = Path(__file__).parents[1]
_TEMPLATE = (
    "cloudbuild.yaml",
    ".dockerignore",
    ".gcloudignore",
    "functions/*/main.py",
    "jobs/*/main.py",
    "infra/*.tf",
    "infra/.gitignore",
    "infra/Dockerfile",
    "infra/image.py",
    "infra/setup.sh",
    "infra/monitoring/*",
)
_GITIGNORE = b".env\n.onceward/\n.venv/\n__pycache__/\n"
_WHEEL = b"Wheel-Version: 1.0\nGenerator: onceward\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def init(folder: Path) -> dict[str, Outcome]:
    """Write each file that is missing. One that exists is never touched."""
    if not (folder / CONFIG).is_file():
        raise Refused(f"{folder} has no {CONFIG}: add one that names your graphs, or go to its folder")
    if any((folder / "infra").glob("*.tf")) and not (folder / "infra/roles.tf").exists():
        raise Refused("infra/ holds other Terraform, which would be applied with Onceward's: rename it")
    files = template()
    name, content = wheel(files)
    # The image takes exactly one wheel, so one of another version stands in this one's place.
    there = sorted(path.name for path in (folder / VENDOR).glob("onceward-*.whl"))
    files[f"{VENDOR}/{there[0] if there else name}"] = content
    if not os.path.lexists(folder / ".gitignore"):  # .gcloudignore includes it, and fails without it
        files[".gitignore"] = _GITIGNORE
    return {name: _place(folder / name, content) for name, content in files.items()}


def template() -> dict[str, bytes]:
    packaged = _PACKAGE / "template"
    root = packaged if packaged.is_dir() else _PACKAGE.parents[1]  # an editable install's checkout
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for pattern in _TEMPLATE
        for path in sorted(root.glob(pattern))
    }


def wheel(template: dict[str, bytes]) -> tuple[str, bytes]:
    """The code that is running now, however it was installed. The same code gives the same bytes."""
    installed = distribution("onceward")
    stem = f"onceward-{installed.version}"
    files = dict(_package_files()) | {f"onceward/template/{name}": data for name, data in template.items()}
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in sorted(files.items())]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        for name, data in [*sorted(files.items()), (record, f"{''.join(lines)}{record},,\n".encode())]:
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            packed.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", archive.getvalue()


def _package_files() -> Iterator[tuple[str, bytes]]:
    for path in _PACKAGE.rglob("*"):
        if path.is_file() and path.parent.name != "__pycache__":
            yield path.relative_to(_PACKAGE.parent).as_posix(), path.read_bytes()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _place(path: Path, content: bytes) -> Outcome:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        # Git on Windows changes line ends at checkout.
        same = path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") == content.replace(b"\r\n", b"\n")
        return "same" if same else "differs"
    return "written"
