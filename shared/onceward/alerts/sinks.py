"""The copies that Firestore and BigQuery get. They are deliveries like any other."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from onceward.alerts.delivery import Parcel, Sender, first
from onceward.dead_letters.records import ACTIONS, DOCUMENT, Action, Letter, letter_part, read
from onceward.dead_letters.settings import DeadLetterSettings
from onceward.storage.envelope import pack, unpack
from onceward.storage.ports import Backend, KeyRange, Mutation, Put, Row, Store

if TYPE_CHECKING:
    from onceward.backends.google.firestore import Collection

FIRESTORE, AUDIT = "firestore", "bigquery"


def trail(backend: Backend, settings: DeadLetterSettings, letter: Letter, action: Action) -> list[Mutation]:
    """A line of the audit trail, to commit along with what it tells of."""
    part = letter_part(letter.id)
    mutations: list[Mutation] = [Put(Row(part, ACTIONS + action.id, pack(action)))]
    if backend.queue or settings.audit_name:
        mutations.append(first(part, action.id, AUDIT, _audit_row(letter, action), action.at))
    return mutations


def _audit_row(letter: Letter, action: Action) -> bytes:
    """It holds no thread id, error text or state, so the trail can outlive a customer's erasure."""
    return pack(
        {
            "event_id": f"{letter.id}/{action.id}",
            "occurred_at": datetime.fromtimestamp(action.at, UTC).isoformat(),
            "action": action.action,
            "actor": action.by or None,
            "reason": action.why or None,
            "detail": action.detail or None,
            "dead_letter_id": letter.id,
            "incident_id": letter.incident,
            "run_id": letter.run_id,
            "graph": letter.graph,
            "kind": letter.kind,
            "cause": letter.cause,
        }
    )


def to_firestore(backend: Backend, settings: DeadLetterSettings) -> bool:
    return bool(backend.queue or settings.firestore_database)


def collection(settings: DeadLetterSettings, spanner_database: str | None) -> "Collection | None":
    database = settings.firestore_database
    if spanner_database and not database:
        database = f"projects/{spanner_database.split('/')[1]}/databases/(default)"
    if database is None:
        return None
    from onceward.backends.google.firestore import Collection

    return Collection(database, "dead_letters")


def senders(store: Store, settings: DeadLetterSettings, documents: "Collection | None") -> dict[str, Sender]:
    table = None
    if settings.audit_name:
        from onceward.backends.google.audit import AuditTable

        table = AuditTable(settings.audit_name, settings.bigquery_emulator_host)

    def audit(parcel: Parcel) -> None:
        if table:  # an operator's process cannot know whether there is one, so it always leaves a row
            table.append(unpack(parcel.data, dict[str, Any]))

    def document(parcel: Parcel) -> None:
        letter_id = parcel.data.decode()
        found, _ = read(store, letter_part(letter_id), DOCUMENT, dict[str, Any])
        if documents and found:
            documents.put(letter_id, found | {"created_at": datetime.fromtimestamp(found["created_at"], UTC)})
            if not store.read([KeyRange(letter_part(letter_id), DOCUMENT)]):  # erased meanwhile
                documents.delete(letter_id)

    return {AUDIT: audit, FIRESTORE: document}
