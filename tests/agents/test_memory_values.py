"""Older projects put bare text in the store, which LangGraph's own stores now refuse too."""

import pytest
from langgraph.graph import MessagesState
from pydantic import BaseModel

from onceward.errors import Unstorable
from tests.effects.parts import chain
from tests.memory.helpers import durable


@pytest.mark.parametrize("value", ["Reply briefly", 3, ["tea", "coffee"]])
def test_a_memory_that_is_no_dict_is_refused_by_name(store, value):
    with pytest.raises(Unstorable, match=rf"'mail\.style'.*must be a dict, not {type(value).__name__}"):
        durable(store).put(("mail",), "style", value)
    assert durable(store).search(()) == []


def test_a_model_is_stored_as_its_fields(store):
    class Style(BaseModel):
        tone: str

    durable(store).put(("mail",), "style", Style(tone="brief"))
    assert durable(store).get(("mail",), "style").value == {"tone": "brief"}


def test_the_node_is_not_tried_again(rig):
    tries = []

    def remember(state, runtime):
        tries.append(1)
        runtime.store.put(("mail",), "style", "Reply briefly")

    run = rig.run(chain(remember, schema=MessagesState).compile(), {"messages": []})
    assert (run.status, tries) == ("dead", [1]) and "must be a dict" in run.error
