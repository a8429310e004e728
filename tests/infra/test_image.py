"""The Dockerfile's commands, run without Docker on a user's project, in an environment with nothing in it."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from onceward.cloud_run import scaffold
from onceward.emulators.process import Server, free_port
from tests.infra.tools import ROOT, call
from tests.support.services import missing

DOCKERFILE = (ROOT / "infra/Dockerfile").read_text()
PROJECT = {
    "langgraph.json": json.dumps(
        {
            "dependencies": [".", "iniconfig"],
            "graphs": {"shop": "./src/shop/graph.py:graph"},
            "env": "keys.txt",
        }
    ),
    # The name alone, and a source that exists only on the developer's machine.
    "pyproject.toml": """
[project]
name = "shop"
version = "1"
dependencies = ["onceward", "six"]
[tool.uv.sources]
onceward = { path = "../onceward", editable = true }
""",
    "src/shop/__init__.py": "",
    "src/shop/prices.py": "FACTOR = 2",
    "src/shop/graph.py": """
from typing import TypedDict
import iniconfig, six
from langgraph.graph import StateGraph
from shop.prices import FACTOR

class State(TypedDict):
    count: int

def double(state):
    return {"count": state["count"] * FACTOR}

graph = StateGraph(State).add_node(double).set_entry_point("double").compile()
""",
    "tests/test_shop.py": "def test_it():\n    open('tested', 'w').close()\n",
    "keys.txt": "KEY=secret",
    "src/.env": "KEY=secret",
}


def uv():
    return shutil.which("uv") or missing("uv is not installed")


class Image:
    def __init__(self, folder):
        self.app, self.venv = folder / "app", folder / "venv"
        self.python = self.venv / "bin/python"
        base = folder / "bin"
        base.mkdir()
        (base / "python").symlink_to(Path(sys.executable).resolve())
        (base / "uv").symlink_to(uv())
        # What uv needs to find packages and its cache.
        kept = re.compile(r"HOME|XDG_\w+|UV_\w+|SSL_\w+|\w+_PROXY", re.IGNORECASE)
        self.env = {name: value for name, value in os.environ.items() if kept.fullmatch(name)}
        self.env["PATH"] = f"{base}:{os.defpath}"

    def run(self, step):
        [command] = re.findall(rf"^RUN (.*infra/image.py {step}.*)", DOCKERFILE, re.MULTILINE)
        command = command.replace("/opt/venv", str(self.venv))
        return subprocess.run(command, shell=True, cwd=self.app, env=self.env, capture_output=True, text=True)


@pytest.fixture
def image(tmp_path):
    image = Image(tmp_path)
    for name, text in PROJECT.items():
        (image.app / name).parent.mkdir(parents=True, exist_ok=True)
        (image.app / name).write_text(text)
    return image


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.timeout(900)
def test_a_project_made_by_the_wheels_init_installs_and_serves(image, tmp_path):
    call(uv(), "build", "--wheel", "--out-dir", tmp_path, ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "unpacked")
    released = {**os.environ, "PYTHONPATH": str(tmp_path / "unpacked")}
    call(sys.executable, "-m", "onceward.cli", "init", image.app, env=released)
    assert {name: (image.app / name).read_bytes() for name in scaffold.template()} == scaffold.template()

    succeeded(image.run("install"))
    [origin] = image.venv.glob("lib/*/site-packages/onceward-*.dist-info/direct_url.json")
    assert "/infra/vendor/onceward-" in origin.read_text()
    assert list(image.venv.glob("lib/*/site-packages/langgraph/pregel/__pycache__/*.pyc"))

    # In the image the tests are a branch of their own, so what follows must work without what they install.
    source = shutil.copytree(image.app, tmp_path / "source")
    succeeded(image.run("finish"))
    assert not [name for name in ("infra", "keys.txt", "src/.env") if (image.app / name).exists()]
    assert list(image.app.glob("src/shop/__pycache__/graph.*.pyc"))
    serves(image, tmp_path / "home")

    image.app = source
    succeeded(image.run("test"))
    assert (source / "tested").exists()
    (source / "src/shop/prices.py").write_text("import not_declared")
    assert "No module named 'not_declared'" in image.run("test").stderr


def serves(image, home):
    assert re.search(r"^USER [1-9]\d*$", DOCKERFILE, re.MULTILINE)
    env = {"PATH": f"{image.venv}/bin", "ONCEWARD_HOME": str(home), "ONCEWARD_LOG_FORMAT": "json"}
    call(image.python, "jobs/migrate/main.py", cwd=image.app, env=env)
    command, port = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1]), free_port()
    clean = [
        "env",
        "-i",
        "-C",
        image.app,
        *(f"{name}={value}" for name, value in env.items()),
        f"PORT={port}",
    ]
    with Server("the image", [*clean, *command, "--host=127.0.0.1"], port):
        start = {"graph": "shop", "input": {"count": 21}, "request_id": "r", "thread_id": "t"}
        event = {"ce-specversion": "1.0", "ce-id": "1", "ce-type": "order"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            client.post("/", json=start, headers=event).raise_for_status()
            client.post("/", json={"thread_id": "t"}).raise_for_status()
    # One process for the rest, as each would spend a second on the same imports.
    rest = """
import glob, runpy, onceward
import onceward.backends.google.otlp, redis
import opentelemetry.exporter.otlp.proto.grpc.metric_exporter
for name in ("sweep", "digest", "archive"):
    runpy.run_path(f"jobs/{name}/main.py", run_name="__main__")
for path in glob.glob("functions/*/main.py"):
    assert callable(runpy.run_path(path)[path.split("/")[1]])
print(onceward.App().get("t").values)
"""
    assert call(image.python, "-c", rest, cwd=image.app, env=env) == "{'count': 42}\n"


def test_without_its_wheel_onceward_is_not_sought_elsewhere(image):
    scaffold.init(image.app)
    shutil.rmtree(image.app / "infra/vendor")
    assert "run `onceward init`" in image.run("install").stderr
    assert not image.venv.exists()


def test_the_step_that_deletes_does_not_run_by_hand(image):
    scaffold.init(image.app)
    assert subprocess.call([sys.executable, "infra/image.py", "finish"], cwd=image.app) == 1
    assert (image.app / "keys.txt").exists()


def test_a_dependency_outside_the_project_is_named(image):
    (image.app / "langgraph.json").write_text('{"dependencies": ["../bin"], "graphs": {}}', "utf-8-sig")
    scaffold.init(image.app)
    assert "../bin, which is not a folder inside" in image.run("install").stderr
