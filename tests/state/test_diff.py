import random
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

from onceward.state.codec import encode
from onceward.state.diff import _common, diff, patch


def cost(old, new):
    edits, buffer = diff(old, new), bytearray(old)
    patch(buffer, edits)
    assert buffer == new
    return sum(len(data) + 8 for _, _, data in edits)


pieces = st.binary(max_size=40) | st.builds(
    lambda seed, size, times: random.Random(seed).randbytes(size) * times,
    st.integers(0, 5),
    st.sampled_from([1, 7, 100, 700]),
    st.sampled_from([1, 3, 40]),
)


@settings(max_examples=300)
@given(st.lists(st.tuples(pieces, st.sampled_from(["both", "both", "old", "new"])), max_size=40))
def test_patching_gives_the_new_bytes(parts):
    cost(*(b"".join(data for data, side in parts if side != other) for other in ("new", "old")))


def conversation(size):
    rng = random.Random(size)
    return [
        AIMessage(rng.randbytes(size // 2).hex(), id=str(uuid.UUID(int=rng.getrandbits(128))))
        for _ in range(201)
    ]


EDITED = AIMessage("edited")
CHANGES = {  # old, new, and how many messages are new
    "append": lambda m: (m[:200], m, 1),
    "the header grows": lambda m: (m[:15], m[:16], 1),
    "sliding window": lambda m: (m[:200], m[1:], 1),
    "window that jumps": lambda m: (m[:200], m[30:], 1),
    "trim to the last few": lambda m: (m[:200], m[190:], 1),
    "removal": lambda m: (m, m[:50] + m[51:], 0),
    "long removal": lambda m: (m, m[:50] + m[120:], 0),
    "long insertion": lambda m: (m[:50] + m[90:], m, 40),
    "edit and append": lambda m: (m[:200], [*m[:70], EDITED, *m[71:]], 2),
    "scattered removals": lambda m: (m, [x for n, x in enumerate(m) if n % 20], 0),
    "nested": lambda m: (
        {"a": (m[:99],), "n": 1, "b": m[100:200]},
        {"a": (m[:100],), "n": 300, "b": m[100:]},
        2,
    ),
}


@pytest.mark.parametrize("size", [60, 1000])
@pytest.mark.parametrize("change", CHANGES)
def test_edits_cost_about_what_changed(change, size):
    old, new, added = CHANGES[change](conversation(size))
    assert cost(encode(old, name="m"), encode(new, name="m")) < added * (size + 230) + 600


def test_many_small_changes_stay_small():
    rows = [{"text": random.Random(n).randbytes(200).hex(), "done": False} for n in range(500)]
    old = encode(rows, name="rows")
    assert cost(old, encode([row | {"done": True} for row in rows], name="rows")) < len(old) / 20


@pytest.mark.parametrize("alphabet", [b"ab", b"a" * 50 + b"b", bytes(range(256))])
def test_work_is_linear_on_unrelated_bytes(alphabet, monkeypatch):
    rng, calls, common = random.Random(1), [], _common
    monkeypatch.setattr("onceward.state.diff._common", lambda *args: calls.append(1) or common(*args))
    cost(*(bytes(rng.choices(alphabet, k=200_000)) for _ in range(2)))
    assert len(calls) < 200_000 / 20


@pytest.mark.parametrize("count", [1, 20])
def test_edits_for_other_bytes_are_refused(count):
    with pytest.raises(ValueError, match="other bytes"):
        patch(bytearray(b"short"), [(50 * n, 10, b"") for n in range(count)])
