"""The audit trail's table in BigQuery. Rows are streamed, as a table takes only 1,500 loads a day."""

from collections.abc import Mapping
from typing import Any

from onceward.backends.google.bigquery import calling, lazy_client
from onceward.storage.ports import Unavailable

SCHEMA = [
    {"name": "event_id", "type": "STRING", "mode": "REQUIRED"},
    {"name": "occurred_at", "type": "TIMESTAMP", "mode": "REQUIRED"},
    {"name": "action", "type": "STRING", "mode": "REQUIRED"},
    *(
        {"name": name, "type": "STRING", "mode": "NULLABLE"}
        for name in "actor reason detail dead_letter_id incident_id run_id graph kind cause".split()  # noqa: SIM905
    ),
]
_SECONDS = 15


class AuditTable:
    def __init__(self, name: str, emulator: str | None = None) -> None:
        """`name` is `project.dataset.table`. The table is created if it is missing."""
        self.name = name
        self._client = lazy_client(name.rpartition(".")[0], emulator)

    def append(self, row: Mapping[str, Any]) -> None:
        """BigQuery drops a repeated `event_id` only for about a minute, so readers should too."""
        from google.api_core.exceptions import NotFound
        from google.cloud.bigquery import Table, TimePartitioning

        once: dict[str, Any] = {"retry": None, "timeout": _SECONDS}
        with calling(self.name):
            client = self._client()
            try:
                errors = client.insert_rows_json(self.name, [row], row_ids=[row["event_id"]], **once)
            except NotFound:
                table = Table(self.name, SCHEMA)
                table.time_partitioning = TimePartitioning(field="occurred_at")
                client.create_table(table, exists_ok=True, **once)
                errors = client.insert_rows_json(self.name, [row], row_ids=[row["event_id"]], **once)
        if errors:
            raise Unavailable(f"{self.name}: a row was refused: {errors[0]['errors'][0].get('reason')}")
