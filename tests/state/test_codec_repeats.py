"""Equal large parts of a value are stored once."""

import copy
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import HumanMessage
from langgraph.types import Send
from ormsgpack import Ext, packb

from onceward.errors import Unstorable
from onceward.state.codec import decode, encode, forms
from onceward.state.codec.repeats import LARGE
from onceward.state.diff import diff
from tests.state.test_codec import Box, Frozen, Point


def text(length, seed=0):
    return random.Random(seed).randbytes(length // 2).hex()


PARTS = {
    "text": lambda: text(100_000),
    "surrogate": lambda: text(100_000) + "\ud800",
    "bytes": lambda: text(100_000).encode(),
    "document": lambda: Document(text(100_000)),
    "chunks": lambda: [text(1000, seed) for seed in range(100)],
    "table": lambda: {seed: text(1000, seed) for seed in range(100)},
    "messages": lambda: [
        HumanMessage(text(10_000 if seed else 99, seed), id=str(seed)) for seed in range(10)
    ],
    "array": lambda: np.arange(12_500),
}


def stored(value):
    return encode(value, name="key")


def loaded(data):
    return decode(data, name="key")


@pytest.mark.parametrize("make", PARTS.values(), ids=PARTS)
def test_it_is_stored_once_whether_identical_or_only_equal(make):
    part = make()
    data = stored([Send("work", {"part": part, "i": i}) for i in range(40)])
    assert len(data) < len(stored(part)) + 40 * LARGE
    assert stored([Send("work", {"part": make(), "i": i}) for i in range(40)]) == data
    sends = loaded(data)
    assert [(stored(send.arg["part"]), send.arg["i"]) for send in sends] == [
        (stored(part), i) for i in range(40)
    ]


@pytest.mark.parametrize("kind", ["text", "bytes", "document", "chunks", "table"])
def test_memory_does_not_multiply(kind):
    part = PARTS[kind]()
    sends = [Send("work", {"part": part, "i": i}) for i in range(400)]
    tracemalloc.start()
    try:
        stored(loaded(stored(sends)))
        assert tracemalloc.get_traced_memory()[1] < 400 * 100_000 / 5
    finally:
        tracemalloc.stop()


def test_one_object_is_not_walked_again_for_each_reference():
    walks = []

    class Counted(Box):
        def __getattribute__(self, name):
            walks.append(name == "__pydantic_fields_set__")
            return super().__getattribute__(name)

    part = [Counted(item=text(100, seed)) for seed in range(50)]
    walks.clear()
    stored([Send("work", part) for _ in range(400)])
    assert sum(walks) == 2 * 50


def test_changing_one_copy_changes_no_other():
    part = {"rows": [Box(item=[seed, bytearray(99)]) for seed in range(50)], "array": np.zeros(999)}
    copies = loaded(stored([part] * 5))
    for number, each in enumerate(copies):
        each["rows"][0].item[1][0] += number
        each["rows"].append(number)
        each["array"] += number
    assert [(each["rows"][0].item[1][0], each["rows"][50:], each["array"][0]) for each in copies] == [
        (number, [number], number) for number in range(5)
    ]


def test_parts_that_only_compare_equal_are_kept_apart():
    value = [[1] * 3000, [1.0] * 3000, [True] * 3000, (1,) * 3000, "a" * 3000, b"a" * 3000] * 2
    assert repr(loaded(stored(value))) == repr(value)


@pytest.mark.parametrize("content", [text(5000, 1), "new"], ids=["repeated", "new"])
def test_appending_a_message_changes_few_bytes(content):
    chat = [HumanMessage(text(5000, seed % 30), id=str(seed)) for seed in range(60)]
    edits = diff(stored(chat), stored([*chat, HumanMessage(content)]))
    assert sum(len(data) for _, _, data in edits) < 200


large = st.sampled_from([text(3000), text(3000, 1), text(3000).encode(), "\ud800" * 3000, 2**80])
leaves = large | st.integers(0, 2) | st.builds(Frozen, large) | st.frozensets(large, max_size=3)
nested = st.recursive(
    leaves | st.just([text(900, seed) for seed in range(9)]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.builds(lambda item, times: [item] * times, inner, st.integers(2, 9)),
        st.dictionaries(large | st.text(max_size=1), inner, max_size=3),
        st.builds(Point, inner, inner),
        st.builds(Box, item=inner),
    ),
    max_leaves=8,
)


@given(nested)
def test_any_mixture_of_repeats_comes_back_and_is_stored_the_same_again(value):
    value = [value, copy.deepcopy(value), {"again": value}]
    data = stored(value)
    assert loaded(data) == value
    assert stored(loaded(data)) == data


@pytest.mark.parametrize("table", [[], [[0, 6]], [[2, 99]], [["a", 1]], None])
def test_a_damaged_table_is_refused(table):
    with pytest.raises(Unstorable, match="'key' cannot be loaded"):
        loaded(packb([2, table, packb(Ext(forms.REPEAT, bytes(4)))]))
