"""Picks the back end from the settings."""

import os

from onceward.backends.sqlite.store import SqliteStore
from onceward.errors import Refused
from onceward.settings import Settings
from onceward.storage.ports import Backend


def connect(settings: Settings) -> Backend:
    if settings.spanner_database:
        from onceward.backends.google import connect_google

        return connect_google(settings.spanner_database)
    for marker in ("K_SERVICE", "CLOUD_RUN_JOB"):
        if os.environ.get(marker):
            raise Refused(
                f"embedded mode would lose its data on Cloud Run ({marker} is set): "
                "set ONCEWARD_SPANNER_DATABASE"
            )
    return Backend(SqliteStore(settings.home / "onceward.db"))
