"""Rules about the package as a whole. `lint-imports` holds the rest."""

import ast
from collections import defaultdict

import pytest

from tests.infra.tools import ROOT
from tests.support.contracts import private_imports


def test_no_class_name_means_two_things():
    homes = defaultdict(list)
    for path in (ROOT / "shared/onceward").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(ROOT)))
    assert len(homes) > 100
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("from langgraph.pregel._loop import SyncPregelLoop", True),
        ("from langgraph.pregel import _loop as loop", True),
        ("import langgraph._internal._config", True),
        ("def f():\n    if TYPE_CHECKING:\n        from langgraph.types import _X", True),
        ("importlib.import_module('langgraph.pregel._algo')", True),
        ("from langgraph.types import Send as _Send", False),
        ("from langgraph.version import __version__", False),
        ("from other._private import name", False),
    ],
)
def test_the_contract_sees_a_private_import_in_any_form(source, private):
    assert bool(list(private_imports(source, {"langgraph"}))) == private
