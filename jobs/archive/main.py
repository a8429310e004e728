"""Moves old threads and history to BigQuery. Run it every day, with any number of tasks."""

import os

from onceward.app import App
from onceward.cloud_run.jobs import job, log
from onceward.errors import OncewardError


@job("archive")
def archive() -> None:
    task, tasks = os.environ.get("CLOUD_RUN_TASK_INDEX", "0"), os.environ.get("CLOUD_RUN_TASK_COUNT", "1")
    outcome = App().archive(task=int(task), tasks=int(tasks))
    log.info("archive: %s", outcome)
    if outcome.failed:
        raise OncewardError(f"{outcome.failed} threads could not be read")


if __name__ == "__main__":
    archive()
