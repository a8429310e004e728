import logging

import pytest

from onceward.runs import resuming
from tests.simulation.world import Violation, World


def test_without_their_ids_a_repeat_passes_the_next_breakpoint(monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "onceward")
    resume = resuming.resume

    def whichever_is_open(change, number, answers, breakpoints, seen):
        found = [each.id for each in change.run.open_breakpoints] if breakpoints else ()
        resume(change, number, answers, found, seen=seen)

    monkeypatch.setattr(resuming, "resume", whichever_is_open)
    with pytest.raises(Violation, match=r"^ungated"):
        for seed in range(1000):
            World(seed).play()
