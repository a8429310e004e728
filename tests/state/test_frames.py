"""Whatever changes a snapshot goes through, its frames add up to it again."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from onceward.state.frames import Frame, Log
from onceward.storage.envelope import unpack

PIECES = [random.Random(n).randbytes(length) for n, length in enumerate((3, 200, 700, 1500, 5000))]
values = st.none() | st.lists(st.sampled_from(PIECES), max_size=4).map(b"".join)


@settings(max_examples=300)
@given(st.lists(st.dictionaries(st.sampled_from("abcde"), values), max_size=12))
def test_frames_add_up_to_the_snapshot(history):
    log, rows, expected = Log(), [], {}
    for changes in history:
        before = log
        log, row = log.append("t", changes)
        rows.append(row)
        expected = {name: value for name, value in (expected | changes).items() if value is not None}
        assert log.snapshot == expected
        assert Log().extend(rows[log.first - 1 :]) == before.extend([row]) == log


def stored(*history):
    log = Log()
    for changes in history:
        log, row = log.append("t", changes)
    return unpack(row.value, Frame).cost() - 512


def test_equal_values_are_stored_once():
    document = random.Random(0).randbytes(100_000)
    assert stored({str(n): document for n in range(50)}) < 101_000
    assert stored({"a": document}, {str(n): document for n in range(50)}) < 100


def test_an_input_that_is_folded_into_the_state_is_not_stored_again():
    said, new = random.Random(0).randbytes(50_000), random.Random(1).randbytes(2000)
    assert stored({"messages": said}, {"input": new}, {"input": None, "messages": said + b"id" + new}) < 100
