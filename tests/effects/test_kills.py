from benchmarks import kills


def test_real_kills_and_takeovers_repeat_and_lose_nothing():
    counts = kills.measure(20, 2)
    assert kills.failures(counts) == {}
    assert counts["kills after it was applied"] and counts["effects"] == 3 * counts["runs"]


def test_nor_do_real_kills_of_nested_agents():
    counts = kills.measure(15, nested=True)
    assert kills.failures(counts) == {}
    assert counts["runs of sync_agents"] and counts["runs of async_agents"]
    assert counts["effects"] == 4 * counts["runs"]
