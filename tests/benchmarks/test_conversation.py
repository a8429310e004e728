import pytest

from benchmarks.conversation import CONVERSATIONS, by_onceward


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_nested_conversation_of_200_messages_stores_under_a_megabyte(name, tmp_path):
    assert 150_000 < by_onceward(CONVERSATIONS[name], tmp_path) < 1_000_000
