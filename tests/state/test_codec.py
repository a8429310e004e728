import dataclasses
import enum
import ipaddress
import json
import pathlib
import re
import subprocess
import sys
import time as clock
import types
import uuid
from array import array
from collections import (
    ChainMap,
    Counter,
    OrderedDict,
    UserDict,
    UserList,
    UserString,
    defaultdict,
    deque,
    namedtuple,
)
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import httpx
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import messages
from langchain_core.documents import Document
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.store.base import SearchItem
from langgraph.types import Command, Interrupt, Overwrite, Send
from ormsgpack import Ext, packb

from onceward.errors import NotApplied, Unstorable
from onceward.state.codec import MAX_DEPTH, decode, encode, fingerprint, forms, to_json
from onceward.state.codec.failures import StoredError

T = TypeVar("T")
built = []


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    sku: str


@dataclasses.dataclass
class Line(Generic[T]):
    cents: T
    total: int = dataclasses.field(init=False)
    never_set: int = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self):
        built.append(self)
        self.total = self.undeclared = self.cents * 2


class Order(pydantic.BaseModel, extra="allow", frozen=True):
    cents: int = pydantic.Field(alias="amount")
    note: str = "none"
    hidden: tuple = pydantic.Field((1,), exclude=True)
    _seen: set = pydantic.PrivateAttr(default_factory=lambda: {"a"})

    @pydantic.field_validator("cents")
    @classmethod
    def double(cls, cents):
        built.append(cents)
        return cents * 2


class Box(pydantic.BaseModel, Generic[T]):
    item: T


class Tags(pydantic.RootModel[list[str]]):
    _source: str = "default"


class Special(pydantic.BaseModel):
    key: pydantic.SecretStr = "hunter2"
    pin: pydantic.Secret[int] = 1234
    site: pydantic.HttpUrl = "https://example.com"
    database: pydantic.PostgresDsn = "postgres://u:p@a:1,b:2/db"
    size: pydantic.ByteSize = "1KiB"
    at: datetime = "2026-01-01T00:00:00+02:00"
    model_config = {"validate_default": True}


@pydantic.dataclasses.dataclass
class Checked:
    n: int


class Declined(Exception):
    def __init__(self, code, *, card):
        built.append(self)
        super().__init__(f"declined: {code}")
        self.card = card


def tags():
    value = Tags(["a"])
    value._source = "changed"
    return value


def reordered():
    value = OrderedDict(a=1, b=2)
    value.move_to_end("a")
    return value


def parts(value):
    """Everything observable, found without the codec's help."""
    if isinstance(value, type) or type(value).__module__ == "typing" or isinstance(value, enum.Enum):
        return value
    if isinstance(value, set | frozenset):
        return type(value), sorted(ascii(parts(item)) for item in value)
    slots = [
        name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[0] != "_"
    ]
    slots += ["__dict__"] if not isinstance(value, ipaddress._IPAddressBase) else []
    slots += [
        "__pydantic_fields_set__",
        "__pydantic_extra__",
        "__pydantic_private__",
        "default_factory",
        "maxlen",
    ]
    own = [(name, parts(getattr(value, name))) for name in slots if hasattr(value, name)]
    if isinstance(value, dict):
        return type(value), own, [(parts(key), parts(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), own, [parts(item) for item in value]
    return type(value), own, hex(value) if type(value) is int else repr(value)


def carried(value):
    data = encode(value, name="key")
    result = decode(data, name="key")
    assert encode(result, name="key") == data
    assert fingerprint(result, name="key") == fingerprint(value, name="key")
    json.dumps(to_json(value), allow_nan=False)
    return result


# Their fingerprints are pinned in codec_version_1.json, so add new values only at the end.
VALUES = [
    *({("sku", 2), ("other", 1)}, frozenset({frozenset({1})}), (), deque([1], maxlen=3), reordered()),
    *(
        defaultdict(list, a=[1]),
        defaultdict(Counter),
        defaultdict(None),
        defaultdict(list[int]),
        Counter("aab"),
    ),
    *(ChainMap({"a": 1}, {}), UserDict(a=1), UserList([1]), UserString("a"), types.MappingProxyType({1: 2})),
    *(bytearray(b"a"), [{"deep": bytearray()}], array("d", [1.5]), 1 + 2j, range(2**70), slice(1, None), ...),
    *(2**80, [-(2**63) - 1, 2**64 - 1], [10**5000], float("nan"), -0.0, Decimal("1.10"), Fraction(1, 3)),
    *(
        date.max,
        time(1, fold=1, tzinfo=UTC),
        timedelta.min,
        timezone(timedelta(hours=2), "EET"),
        clock.gmtime(0),
    ),
    *(
        datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")),
        datetime.min,
        uuid.UUID(int=7),
    ),
    *(pathlib.Path("a/\udcff"), pathlib.PureWindowsPath("C:/a"), re.compile(b"a+", re.I), re.compile("\\w")),
    *(
        ipaddress.ip_address("fe80::1%eth0"),
        ipaddress.ip_network("10.0.0.0/8"),
        ipaddress.ip_interface("::1/64"),
    ),
    *("nul\0", "half \ud83d", "\ud83d\ude00", {"\ud800": 1}, types.SimpleNamespace(a=(1,))),
    {1: "a", (1, 2): {None: 2**80}, Colour.RED: 1, Frozen("a"): 2, b"b": 3, 2**80: 4, "s": "\ud800"},
    *(Colour.RED, Access.READ | Access.WRITE, Access(0), Access(8), re.I | re.M, Point(1, Point(2))),
    *(namedtuple("Loose", "a b")(1, 2), Frozen("a"), Line(2), Line[int](2), Checked("1")),
    *(Order(amount=1, surprise={1}), Order.model_construct(), tags(), Special()),
    *(Box[int](item=1), Box(item=Box[list[Frozen] | None](item=None)), Box[Literal["a"]](item="a")),
    messages.AIMessage(
        "\ud800", tool_calls=[{"name": "f", "args": {"n": 2**80}, "id": "1"}], odd=(1,), id="1"
    ),
    messages.ToolMessage(
        [{"type": "text", "text": "a"}], tool_call_id="1", artifact=Frozen("a"), status="error", id="2"
    ),
    *(messages.AIMessageChunk("a", id="3"), messages.RemoveMessage("1"), messages.AIMessage("a").text),
    *(
        Document("a", metadata={"at": date.min}),
        Send("n", (1,), timeout=5),
        Overwrite([1]),
        _DeltaSnapshot([1]),
    ),
    *(Command(update={"a": (1,)}, goto=[Send("n", 1)]), Interrupt({1}, "id", response_schema=Order)),
    SearchItem(("a",), "k", {"n": 1}, datetime.min, datetime.max, 0.5),
    *(
        KeyError("k"),
        Declined(51, card=(4, 2)),
        NotApplied("no", retryable=True),
        ExceptionGroup("g", [OSError()]),
    ),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_it_comes_back_whole_and_no_constructor_runs(value):
    built.clear()
    assert parts(carried(value)) == parts(value)
    assert built == []


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.decimals(allow_nan=False),
    st.datetimes(timezones=st.none() | st.just(UTC)),
    st.uuids(),
    st.sampled_from([Colour.RED, Frozen("a")]),
)
hashable = st.recursive(leaves, lambda inner: st.tuples(inner, inner) | st.frozensets(inner), max_leaves=3)
anything = st.recursive(
    hashable | st.builds(bytearray, st.binary()),
    lambda inner: st.one_of(
        st.lists(inner),
        st.dictionaries(hashable, inner),
        st.dictionaries(st.text(), inner),
        st.builds(Point, inner, inner),
        st.builds(Box, item=inner),
        st.builds(deque, st.lists(inner)),
    ),
    max_leaves=10,
)


@settings(max_examples=150)
@given(anything)
def test_any_mixture_comes_back_whole(value):
    result = carried(value)
    assert result == value
    assert "frozenset" in ascii(value) or parts(result) == parts(value)  # a repr shows set order


def test_secrets_are_kept_but_not_shown():
    assert carried(Special()).key.get_secret_value() == "hunter2"
    assert not re.search("hunter2|1234", json.dumps(to_json(Special())))


class Client:
    def __repr__(self):
        return "hunter2"


class Text(str):
    pass


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (Client(), "Client"),
        (Text("hunter2"), "Text"),
        ({Text("hunter2"): 1}, "Text"),
        (memoryview(b"hunter2"), "memoryview"),
        (defaultdict(lambda: 0), "function"),
        (defaultdict(subprocess.Popen), "Popen"),
        (Ext(1, b""), "Ext"),
        (list["hunter2"], "str"),  # noqa: F821
    ],
)
@pytest.mark.parametrize("function", [encode, fingerprint])
def test_anything_else_is_refused_by_key_and_type(function, value, kind):
    with pytest.raises(Unstorable, match=f"'cart'.*{kind}") as caught:
        function({"deep": [Box(item=value)]}, name="cart")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, lambda v: frozenset([v])])
def test_nesting_has_a_limit(wrap):
    value = 1
    for _ in range(MAX_DEPTH):
        value = wrap(value)
    assert decode(encode(value, name="key"), name="key") == value
    with pytest.raises(Unstorable, match="nested more than 200"):
        encode(wrap(value), name="key")


def test_a_cycle_is_refused_and_can_still_be_shown():
    value = Box(item=[])
    value.item += [value, value]
    with pytest.raises(Unstorable, match="contains itself"):
        encode(value, name="key")
    assert len(to_json(value)["item"]) == 2


def test_an_exception_is_always_stored():
    missing = carried(FileNotFoundError(2, "gone", "a.txt"))
    assert (type(missing), missing.errno, missing.filename) == (FileNotFoundError, 2, "a.txt")

    error = httpx.ConnectError("refused", request=httpx.Request("GET", "http://localhost"))
    error.itself = error
    result = carried(error)
    assert (type(result), str(result)) == (httpx.ConnectError, "refused")
    with pytest.raises(Unstorable, match=r"httpx\.Request"):
        _ = result.request.url

    with pytest.raises(pydantic.ValidationError) as caught:
        Box[int](item="x")
    result = decode(encode(caught.value, name="key"), name="key")
    assert (type(result), str(result)) == (StoredError, str(caught.value))
    assert carried(result).kind.endswith("ValidationError")


def forged(tag, *items):
    return packb([1, Ext(tag, packb(items))])


@pytest.mark.parametrize(
    "data",
    [
        forged(forms.OBJECT, "subprocess:Popen", {}, [], None),
        forged(forms.OBJECT, "os:system", {}, [], None),
        forged(forms.OBJECT, "this:Zen", {}, [], None),
        forged(forms.OBJECT, "langgraph.types_this:Zen", {}, [], None),
        forged(forms.MODEL, "subprocess:Popen", {}, [], None, None, None),
        forged(forms.MEMBER, "subprocess:Popen", "true"),
        forged(forms.TYPE, "class", "subprocess:Popen"),
        forged(forms.TYPE, "[]", Ext(forms.TYPE, packb(["class", f"{__name__}:Box"])), "__import__('this')"),
        forged(forms.VALUE, "eval", "1"),
        forged(99),
        b"",
        packb([2, None]),
        encode(["hunter2"], name="key")[:-1],
    ],
)
def test_stored_bytes_cannot_choose_code(data):
    with pytest.raises(Unstorable, match="'key' cannot be loaded"):
        decode(data, name="key")
    assert "this" not in sys.modules


def test_a_fingerprint_ignores_order_and_nothing_else():
    def mark(value):
        return fingerprint(value, name="arguments")

    assert mark({"a": 1, "b": {1: 2, 3: 4}}) == mark({"b": {3: 4, 1: 2}, "a": 1})
    assert mark(Order(amount=1)) == mark(Order(amount=1, note="none"))
    different = [
        1,
        "1",
        [1],
        (1,),
        {1},
        [[1]],
        [1, 2],
        [2, 1],
        {1: 2},
        {2: 1},
        ["ab", "c"],
        ["a", "bc"],
        Frozen("1"),
    ]
    assert len({mark(value) for value in different}) == len(different)


def test_appending_changes_the_header_and_the_tail():
    chat = [messages.HumanMessage(str(n)) for n in range(21)]
    assert encode(chat, name="m")[5:].startswith(encode(chat[:20], name="m")[5:])


def test_readable_forms():
    value = [
        messages.HumanMessage("hi", id="1"),
        date.min,
        Decimal("1.10"),
        b"\xff",
        float("nan"),
        {1: 1, "1": 2},
        Client(),
    ]
    assert to_json(value) == [
        {"content": "hi", "type": "human", "id": "1"},
        *("0001-01-01", "1.10", "base64:/w==", "NaN", {"1": 1, "1'": 2}, f"<{__name__}.Client>"),
    ]
