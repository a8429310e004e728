"""Runs one step. Takes a Pub/Sub push, a CloudEvent or a task."""

from onceward.cloud_run.step import step

__all__ = ["step"]
