"""LangGraph's checkpointer on Cloud Spanner."""

from typing import TYPE_CHECKING

from onceward.saver import StoreSaver

if TYPE_CHECKING:
    from google.cloud.spanner_v1.database import Database


class SpannerSaver(StoreSaver):
    """Pass it to `graph.compile(checkpointer=...)`. Call `setup()` once to create its tables."""

    def __init__(self, database: "Database") -> None:
        from onceward.backends.google.spanner import SpannerStore

        super().__init__(SpannerStore.of(database))
