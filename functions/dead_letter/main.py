"""Records dead letters and tells people. Takes a push from the topic `agent-dead-letters`."""

from onceward.cloud_run.dead_letter import dead_letter

__all__ = ["dead_letter"]
