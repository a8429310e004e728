"""The console. Answers only requests that Identity-Aware Proxy has signed."""

from onceward.cloud_run.console import console

__all__ = ["console"]
