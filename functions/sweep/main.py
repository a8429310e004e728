"""Wakes the runs whose message was lost. Have a scheduler POST to it every minute."""

from onceward.cloud_run.sweep import sweep

__all__ = ["sweep"]
