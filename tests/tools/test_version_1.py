"""Agents that release 0.1.0 left at an approval, or in doubt just after one. Never regenerate the rows."""

import base64
import json
from pathlib import Path

import pytest

from onceward.storage.ports import Insert, Row
from tests.support.world import World
from tests.tools.graphs_1 import graphs
from tests.tools.parts import APPROVE

# The key that 0.1.0 sent, or went on to send, from inside each thread's tool.
KEYS = {
    "flat": "881f7fcdd1c1a77ef7fa514ceecbad3c",
    "nested": "0d876672fb583c739f9f070756da5bab",
    "flat-in-doubt": "b82bc0d3978cbfda0b23678f06d81e3a",
    "nested-in-doubt": "37ffb04e516088c19cdbd537c45877f2",
}


@pytest.mark.parametrize("thread", KEYS)
def test_it_carries_on_with_the_same_key(store, provider, thread):
    lines = Path(__file__).with_name("version_1_approvals.jsonl").read_text().splitlines()
    rows = map(json.loads, lines)
    store.commit([Insert(Row(part, key, base64.b64decode(value), *rest)) for part, key, value, *rest in rows])
    world = World(store, graphs(provider))
    app = world.app()
    if questions := app.get(thread).interrupts:
        app.resume(thread, {questions[0].id: APPROVE})
    else:
        app.retry(thread)
    world.drain()
    assert (app.get(thread).status, provider.keys) == ("done", [None, KEYS[thread]])
    assert {each.name: each.state for each in app.effects(thread)} == {"pay": "applied", "charge": "applied"}
