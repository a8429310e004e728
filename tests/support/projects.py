"""A user's project in a temporary working directory."""

import os
import sys
from unittest import mock

import pytest

from onceward.graphs import loader


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Call it with {path: text}. What the project imported or set is forgotten afterwards."""
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(loader, "_names", {})

    def write(files):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return root

    before = set(sys.modules)
    with mock.patch.dict(os.environ):
        yield write
    for name in set(sys.modules) - before:
        if str(root) in repr(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]
