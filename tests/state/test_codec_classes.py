"""Finding a class again: in another process, after a deploy, and among namesakes."""

import asyncio
import dataclasses
import enum
import os
import subprocess
import sys
import textwrap
import types
from contextlib import closing
from dataclasses import dataclass
from typing import TypedDict

import httpx
import pydantic
import pytest
from langgraph.graph import StateGraph

from onceward.errors import Unstorable
from onceward.state.codec import decode, encode, reading_for

SHOP = """
import dataclasses, enum, pathlib, typing, pydantic
from onceward.state.codec import decode, encode, fingerprint, reading_for

T = typing.TypeVar("T")

class Box(pydantic.BaseModel, typing.Generic[T]):
    item: T

def build():
    @dataclasses.dataclass
    class Local:
        tags: set

    def node():
        from billing import Invoice
        return [Box[Local](item=Local({"a", "b", "c", "d"})), Invoice(5)]

    return node

graph = build()
if __name__ == "__main__":
    pathlib.Path("state").write_bytes(encode(graph(), name="key"))
    pathlib.Path("mark").write_bytes(fingerprint(graph(), name="key"))
"""
READER = """
import importlib.util, pathlib, sys
from onceward.state.codec import *
from onceward.errors import Unstorable

spec = importlib.util.spec_from_file_location("graph_1f3a", "shop.py")
shop = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(shop)
data = pathlib.Path("state").read_bytes()
try:
    decode(data, name="key")
except Unstorable as error:
    print(error)
assert "billing" not in sys.modules
with reading_for(shop.graph):
    value = decode(data, name="key")
assert value == shop.graph()
assert fingerprint(value, name="key") == pathlib.Path("mark").read_bytes()
"""


def test_another_process_finds_script_local_generic_and_lazily_imported_classes(tmp_path):
    (tmp_path / "billing").mkdir()
    (tmp_path / "billing/__init__.py").write_text("from .models import Invoice")
    (tmp_path / "billing/models.py").write_text(
        "import collections\nInvoice = collections.namedtuple('Invoice', 'n')"
    )
    (tmp_path / "shop.py").write_text(SHOP)
    for seed, arguments in enumerate([["shop.py"], ["-c", READER]], 1):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    assert "billing.models.Invoice is not loaded in this process" in done.stdout


def build():
    class Size(enum.Enum):
        SMALL = 1

    class State(TypedDict):
        small: bool

    graph = (
        StateGraph(State).add_node("n", lambda state: {"small": Size.SMALL}).set_entry_point("n").compile()
    )
    return graph, Size


def test_each_graph_from_one_factory_gets_its_own_class():
    built = [build(), build(), build()]
    data = encode(built[1][1].SMALL, name="key")
    for graph, size in built:
        with reading_for(graph):
            assert decode(data, name="key") is size.SMALL


def test_namesakes_in_one_graph_are_told_apart_by_their_fields_or_refused():
    first, second, twin = (pydantic.create_model("Args", **{field: int}) for field in "abb")

    def graph():
        return first, second

    def ambiguous():
        return second, twin

    data = encode([first(a=1), second(b=2)], name="key")
    with reading_for(graph):
        assert [type(value) for value in decode(data, name="key")] == [first, second]
    with reading_for(ambiguous), pytest.raises(Unstorable, match="2 classes called Args"):
        decode(data, name="key")


@pytest.fixture
def deploy(monkeypatch):
    def load(source):
        module = types.ModuleType("deployed")
        vars(module).update(dataclasses=dataclasses, pydantic=pydantic, enum=enum)
        monkeypatch.setitem(sys.modules, "deployed", module)
        exec("import typing\n" + textwrap.dedent(source) + "\ndef graph(): return Order", vars(module))
        return module

    return load


KINDS = [
    "class Order(pydantic.BaseModel):",
    "@dataclasses.dataclass\nclass Order:",
    "@dataclasses.dataclass(slots=True, frozen=True)\nclass Order:",
    "class Order(typing.NamedTuple):",
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_field_added_by_a_deploy_takes_its_default_or_is_named(deploy, kind):
    data = encode(deploy(f"{kind} cents: int").Order(cents=5), name="order")
    later = deploy(f"{kind} cents: int; currency: str = 'EUR'")
    assert decode(data, name="order") == later.Order(cents=5, currency="EUR")
    deploy(f"{kind} cents: int; currency: str")
    with pytest.raises(Unstorable, match=r"'order'.*now has the field 'currency'"):
        decode(data, name="order")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_loaded_twice_gives_each_graph_its_own_class(deploy, kind):
    modules = [deploy(f"{kind} cents: int") for _ in range(2)]
    for writer in modules:
        data = encode(writer.Order(cents=5), name="order")
        for reader in modules:
            with reading_for(reader.graph):
                assert type(decode(data, name="order")) is reader.Order


def test_a_removed_enum_member_is_refused(deploy):
    data = encode(deploy("class Order(enum.Enum): OPEN = 1").Order.OPEN, name="order")
    deploy("class Order(enum.Enum): CLOSED = 1")
    with pytest.raises(Unstorable, match="no longer has the stored member"):
        decode(data, name="order")


def test_an_alias_keeps_a_renamed_class_loadable(deploy):
    data = encode(deploy(f"{KINDS[0]} cents: int").Order(cents=5), name="order")
    later = deploy("class Purchase(pydantic.BaseModel): cents: int\nOrder = Purchase")
    with reading_for(later.graph):
        assert decode(data, name="order") == later.Purchase(cents=5)


def test_a_graph_does_not_reach_another_through_the_event_loop_or_a_client():
    client = httpx.Response(200)

    def build(loop):
        @dataclass
        class Receipt:
            cents: int

        def graph():
            return Receipt, loop, client

        client.extensions[id(graph)] = graph
        loop.call_later(3600, graph)
        return graph

    with closing(asyncio.new_event_loop()) as loop:
        graphs = [build(loop), build(loop)]
        data = encode(graphs[0]()[0](5), name="receipt")
        for graph in graphs:
            with reading_for(graph):
                assert type(decode(data, name="receipt")) is graph()[0]
