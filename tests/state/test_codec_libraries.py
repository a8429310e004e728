"""NumPy, pandas, the replies of model providers, and classes declared with `storable`."""

import dataclasses
import json
import subprocess
import sys
from datetime import UTC, date, timedelta, timezone
from decimal import Decimal

import attrs
import httpx2
import numpy as np
import openai
import pandas as pd
import pydantic.v1
import pytest
from dateutil import tz
from hypothesis import given
from hypothesis.extra import numpy as arrays
from langchain_openai import ChatOpenAI
from numpy.testing import assert_equal

import onceward
from onceward.errors import Refused, Unstorable
from onceward.state.codec import decode, encode, fingerprint, to_json
from onceward.state.codec.fields import signature_of
from tests.state.test_codec import Box, carried

PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,)), (("title", "c"), [("d", "O"), ("e", "U2")])], align=True)
GRID = np.arange(24).reshape(2, 3, 4)
NUMPY = [
    *(np.ones((2, 2), code) for code in "?bBhHiIlLqQefdgFDG"),
    *(GRID.astype(">i4"), GRID.T, GRID[::-1, 1:, ::2], np.broadcast_to(1.5, (2, 2)), np.ones(2, ">g")),
    *(np.array(1.5), np.zeros((0, 3)), np.array([np.nan, -0.0, np.inf]), np.zeros(2, "V3"), np.zeros(2, [])),
    *(np.array(["é", "\ud800b"]), np.array([b"a\0b"]), np.array(["2026-01-01", "NaT"], "M8[D]")),
    *(np.array([1], "m8[25us]"), np.array([(1, (2, 3), ([4], "x"))], PADDED), np.zeros((2, 0), PADDED)),
    *(np.fromiter([[1, 2], [3, 4]], object), np.array([[Decimal(1), None], [{1}, "a"]]).T, np.array(None)),
    *(np.array(["a", None], np.dtypes.StringDType(na_object=None)), np.array(["a"], "T")),
    *(np.rec.array([(1, 2.5)], "i4,f4"), np.rec.array([(1, 2.5)], "i4,f4")[0], np.zeros(1, "i4,f4")[0]),
    *(np.ma.array([1, 2], mask=[0, 1], fill_value=9, hard_mask=True), np.ma.array([1.5])),
    *(np.float32(0.1), np.float64(1), np.bool_(True), np.uint64(2**64 - 1), np.longlong(1), np.longdouble(1)),
    *(np.str_("a\0"), np.str_(""), np.bytes_(b"a\0"), np.datetime64("2026-01"), np.timedelta64(1, "ns")),
    *(np.void(b"ab"), np.complex64(1j), np.zeros(1, np.dtype("f4", metadata={"unit": "kg"}))),
]


@pytest.mark.parametrize("value", NUMPY, ids=lambda value: f"{type(value).__name__} {value.dtype.str}")
def test_numpy_comes_back_exactly(value):
    result = carried(value)
    assert (type(result), repr(result), result.shape) == (type(value), repr(value), value.shape)
    assert (result.dtype, result.dtype.type) == (value.dtype, value.dtype.type)
    assert result.dtype.metadata == value.dtype.metadata
    assert carried(value.dtype) == value.dtype
    if isinstance(value, np.ndarray):
        assert result.flags.writeable and np.isfortran(result) == np.isfortran(value)
    assert "<numpy" not in json.dumps(to_json(value))


@given(arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_comes_back_bit_for_bit(value):
    result = carried(value)
    assert (result.dtype, result.shape, result.tobytes()) == (value.dtype, value.shape, value.tobytes())


def mark(value):
    return fingerprint(value, name="arguments")


def test_an_arrays_fingerprint_is_its_dtype_shape_and_items():
    assert mark(GRID) == mark(np.asfortranarray(GRID)) == mark(np.repeat(GRID, 2, axis=2)[..., ::2])
    for dtype in (np.dtype("u1,f8", align=True), np.dtype("g")):
        clean, dirty = np.ones(2, dtype), np.ones(2, dtype)
        dirty.view("u1")[1 if dtype.names else -1] = 255  # padding, at least on x86
        assert (mark(clean) == mark(dirty)) == np.array_equal(clean, dirty)
    different = [GRID, GRID + 1, GRID.astype("u8"), GRID.reshape(3, 2, 4), GRID.tolist(), np.int64(1), 1]
    assert len(set(map(mark, different))) == len(different)


MOMENTS = pd.date_range("2026-11-01", periods=3, freq="h", tz="America/New_York", name="at")
FRAME = pd.DataFrame(
    {
        "int": [1, 2, 3],
        "float": np.array([0.1, np.nan, 3], "f4"),
        "str": ["a", None, "\0"],
        "string": pd.array(["a", None, "c"], "string"),
        "text objects": pd.Series(["a", "b", "c"], dtype=object),
        "objects": [Decimal(1), [1], date.min],
        "time objects": pd.Series(list(MOMENTS), dtype=object),
        "nullable": pd.array([1, None, 3], "UInt8"),
        "nullable float": pd.array([1.5, None, 3], "Float32"),
        "nullable bool": pd.array([True, None, False]),
        "category": pd.Categorical(["b", None, "b"], ["z", "b"], ordered=True),
        "bins": pd.cut([1, 2, 3], 2),
        "zoned": MOMENTS,
        "naive": np.array(["1066-10-14", "NaT", "2026-01-01"], "M8[s]"),
        "duration": pd.to_timedelta([1, None, 3], "ms"),
        "period": pd.period_range("2026Q1", periods=3, freq="Q-MAR"),
        "interval": pd.interval_range(MOMENTS[0], periods=3, closed="both"),
    }
)
NOTED = FRAME[["int"]].set_flags(allows_duplicate_labels=False)
NOTED.attrs["source"] = ("a", 1)
FRAMES = [
    *(FRAME, FRAME.iloc[:0], FRAME[[]], FRAME.iloc[::-2], FRAME[["int", "int"]], NOTED, pd.DataFrame()),
    *(FRAME.set_index(["category", "zoned"]), FRAME.set_index(MOMENTS), pd.DataFrame(GRID[0], [0, 0, 1])),
    FRAME.groupby("str").agg({"int": ["sum", "max"]}),
]
INDEXES = [
    *(pd.Index(FRAME[name]) for name in FRAME),
    *(MOMENTS, pd.timedelta_range(0, periods=2, freq="2D"), pd.RangeIndex(9, 0, -2, name=("a", 1))),
    *(pd.Index([(1, 2)], tupleize_cols=False), pd.MultiIndex.from_product([[1, 2], ["a", None]])[:2]),
    pd.bdate_range("2026-01-01", periods=3),
]
ZONES = [None, UTC, "Europe/Paris", timezone(timedelta(hours=2)), tz.tzutc(), tz.tzoffset("EET", 7200)]
SCALARS = [
    *(pd.Timestamp("2026-01-01 00:00:00.000000001", tz=zone) for zone in ZONES),
    *(*MOMENTS, pd.Timestamp("1066-10-14").as_unit("s"), pd.Timedelta(1), pd.Timedelta(1, "s").as_unit("s")),
    *(pd.Period("2026-01", "M"), pd.Interval(0, 1.5, "left"), pd.NA, pd.NaT, pd.offsets.MonthEnd(2)),
    *FRAME.dtypes,
    *(FRAME[name].array for name in FRAME),
]


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_comes_back_exactly(frame):
    result = carried(frame)
    pd.testing.assert_frame_equal(result, frame, check_exact=True, check_index_type=True)
    assert result.attrs == frame.attrs
    assert "<pandas" not in json.dumps(to_json(frame))


@pytest.mark.parametrize("name", FRAME)
def test_a_series_comes_back_exactly_and_can_be_changed(name):
    result = carried(FRAME[name])
    pd.testing.assert_series_equal(result, FRAME[name], check_exact=True, check_index_type=True)
    result.iloc[1] = result.iloc[0]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
def test_an_index_comes_back_exactly(index):
    pd.testing.assert_index_equal(carried(index), index, exact=True)
    assert repr(carried(index)) == repr(index)


@pytest.mark.parametrize("value", SCALARS, ids=lambda value: type(value).__name__)
def test_the_rest_of_pandas_comes_back_exactly(value):
    def facts(value):
        return type(value), repr(value), [getattr(value, name, None) for name in ("unit", "fold")]

    assert_equal(facts(carried(value)), facts(value))


def test_a_frames_fingerprint_is_its_labels_dtypes_and_values():
    hidden = [pd.Series(pd.arrays.IntegerArray(np.array([n]), np.array([True]))) for n in (1, 2)]
    assert mark(hidden[0]) == mark(hidden[1])
    frame = FRAME[["int", "str"]]
    assert mark(frame) == mark(pd.DataFrame({"int": [1, 2, 3], "str": ["a", None, "\0"]}))
    different = [frame, frame[::-1], frame.assign(int=0), frame.astype({"int": "i4"}), frame.add_prefix("x")]
    assert len(set(map(mark, different))) == len(different)


class Table(pd.DataFrame):
    pass


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (np.array([object()]), "object"),
        (pd.DataFrame({"a": [print]}), "builtin_function"),
        (Table(), "Table"),
        (np.ones(2).view(np.memmap), "memmap"),
        (np.random.default_rng(1), "Generator"),
        (pd.Series([0, 1], dtype="Sparse[int]"), "SparseArray"),
        (pd.bdate_range("2026-01-01", periods=2, freq="C", holidays=["2026-01-02"]), "CustomBusinessDay"),
        (FRAME.groupby("int"), "DataFrameGroupBy"),
    ],
)
def test_what_would_not_come_back_exactly_is_refused(value, kind):
    with pytest.raises(Unstorable, match=f"'key'.*{kind}"):
        encode(value, name="key")


def test_readable_forms():
    frame = FRAME[["float", "nullable", "naive"]][1:2].reset_index(drop=True)
    value = [np.array([[0.1]], "f4"), np.datetime64("2026-01-01"), np.zeros(1, [("n", "i4")]), frame]
    assert to_json([*value, pd.Series([1, 2], ["a", "a"]), MOMENTS[0], np.bool_(True)]) == [
        *([[0.1]], "2026-01-01", [{"n": 0}], [{"float": "NaN", "nullable": None, "naive": None}]),
        *({"a": 1, "a (2)": 2}, "2026-11-01T00:00:00-04:00", True),
    ]


def test_a_huge_array_is_shown_as_numpy_abbreviates_it():
    assert to_json(np.zeros(2_000_000, "u1")).startswith("array([0, 0, 0, ..., 0, 0, 0]")


IMPORTS = """
import sys
from onceward.state.codec import *

def imported():
    return [name for name in ("numpy", "pandas") if name in sys.modules]

to_json(decode(encode({"a": (1, {2})}, name="key"), name="key"))
assert imported() == []
array, frame = (bytes.fromhex(data) for data in sys.argv[1:])
decode(array, name="key")
assert imported() == ["numpy"]
sys.modules["pandas"] = None
decode(frame, name="key")
"""


def test_a_library_is_imported_only_for_a_value_of_its_own():
    stored = [encode(value, name="key").hex() for value in (GRID, NOTED)]
    done = subprocess.run([sys.executable, "-c", IMPORTS, *stored], capture_output=True, text=True)
    assert "'key' cannot be loaded: it holds a value of pandas, which is not installed" in done.stderr


class City(pydantic.BaseModel):
    name: str


def provider(request):
    text = '{"name": "Oslo"}'
    common = {"id": "1", "model": "m", "created": 1, "created_at": 1, "newer_than_the_sdk": {"a": 1}}
    if request.url.path.endswith("responses"):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output = [{"type": "message", "id": "2", "role": "assistant", "content": content}]
        return httpx2.Response(200, json=common | {"output": output, "status": "completed"})
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return httpx2.Response(200, json=common | {"choices": [choice], "usage": usage})


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_what_a_providers_client_returns_is_stored():
    client = httpx2.Client(transport=httpx2.MockTransport(provider))
    options = {"api_key": "none", "base_url": "http://localhost/v1", "http_client": client}
    sdk, asked = openai.OpenAI(**options), [{"role": "user", "content": "Which city?"}]
    replies = [
        sdk.chat.completions.create(model="m", messages=asked),
        sdk.chat.completions.parse(model="m", messages=asked, response_format=City),
        sdk.responses.parse(model="m", input=asked, text_format=City),
    ]
    for responses in (False, True):
        model = ChatOpenAI(model="m", use_responses_api=responses, include_response_headers=True, **options)
        replies.append(model.with_structured_output(City, include_raw=True).invoke(asked))
    for reply in replies:
        assert (type(carried(reply)), carried(reply)) == (type(reply), reply)
        assert "Oslo" in json.dumps(to_json(reply))


def test_an_sdks_reply_is_never_validated():
    """Version 0.1 stored such replies too, and the SDK keeps what it does not expect."""
    reply = openai.types.CompletionUsage.model_construct(total_tokens="many")
    assert carried(reply).total_tokens == "many" and signature_of(type(reply)) is None


@attrs.frozen
class Parcel:
    kilos: int = attrs.field(converter=lambda kilos: kilos * 2)
    _tags: list = attrs.Factory(list)


class Legacy(pydantic.v1.BaseModel):
    parcel: object
    note: str = "none"
    _seen: int = pydantic.v1.PrivateAttr(3)


def test_attrs_classes_and_pydantic_1_models():
    value = Legacy(parcel=Parcel(2, ["a"]))
    result = carried(value)
    assert (result, result.__fields_set__, result._seen) == (value, {"parcel"}, 3)
    assert to_json(value) == {"parcel": {"kilos": 4, "_tags": ["a"]}, "note": "none"}


def money_class():
    class Money:
        def __init__(self, amount):
            self.amount = amount

    return Money


def test_storable_teaches_exactly_one_class():
    Money = money_class()
    with pytest.raises(Unstorable, match=r"Money.*onceward\.storable"):
        encode(Money(1), name="key")
    onceward.storable(Money, dump=lambda money: {"of": money.amount}, load=lambda data: Money(data["of"]))
    result = carried(Box(item=[Money(Decimal("1.10"))])).item[0]
    assert (type(result), str(result.amount), to_json(result)) == (Money, "1.10", {"of": "1.10"})
    assert len({mark(value) for value in (Money(1), Money(1), Money(2), {"of": 1})}) == 3
    with pytest.raises(Unstorable, match="Euros"):
        encode(type("Euros", (Money,), {})(1), name="key")


def test_storable_changes_no_key_and_no_stored_value_of_a_class_that_was_stored_before():
    @dataclasses.dataclass
    class Account:
        number: int
        client: object = None

    data, before = encode(Account(1), name="key"), mark(Account(1))
    onceward.storable(Account, dump=lambda account: account.number, load=Account)
    assert (decode(data, name="key"), mark(Account(1))) == (Account(1), before)
    assert decode(encode(Account(1, object()), name="key"), name="key") == Account(1)
    assert mark(Account(1, object())) != mark(Account(2, object()))


def test_storable_names_what_went_wrong_without_the_value():
    Money = money_class()
    onceward.storable(Money, dump=lambda money: money.amount.strip(), load=int)
    with pytest.raises(Unstorable, match=r"'key'.*dump function of .*Money raised AttributeError$"):
        encode(Money(1), name="key")
    with pytest.raises(Unstorable, match=r"'key'.*load function of .*Money raised ValueError$"):
        carried(Money("hunter2"))
    with pytest.raises(Unstorable, match=r"load function of .*Money returned a int$"):
        carried(Money("1"))
    data = encode(Money("1"), name="key")
    undeclared = money_class()

    def graph():
        return undeclared

    with onceward.reading_for(graph), pytest.raises(Unstorable, match="has not been declared"):
        decode(data, name="key")
    for cls, dump in [(Money(1), str), (dict, str), (Decimal, str), (Money, None)]:
        with pytest.raises(Refused):
            onceward.storable(cls, dump=dump, load=str)
