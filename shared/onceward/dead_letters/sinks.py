"""The copies that Firestore and BigQuery get. They are deliveries like any other."""

from datetime import UTC, datetime
from typing import Any

from onceward.alerts.delivery import Parcel, Sender, first
from onceward.dead_letters.documents import redacted
from onceward.dead_letters.records import Action, Letter
from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import ACTIONS, DOCUMENT, LETTER, letter_part
from onceward.storage.ports import Backend, KeyRange, Mutation, Put, Row, Store
from onceward.storage.records import read
from onceward.storage.services import Services
from onceward.util.redaction import redact_data

FIRESTORE, AUDIT = "firestore", "bigquery"


def trail(backend: Backend, letter: Letter, action: Action) -> list[Mutation]:
    """A line of the audit trail, to commit along with what it tells of."""
    part = letter_part(letter.id)
    mutations: list[Mutation] = [Put(Row(part, ACTIONS + action.id, pack(action)))]
    if backend.services.audit:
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


def senders(store: Store, services: Services) -> dict[str, Sender]:
    table, documents = services.audit, services.documents

    def audit(parcel: Parcel) -> None:
        if table:
            table.append(redact_data(unpack(parcel.data, dict[str, Any])))

    def document(parcel: Parcel) -> None:
        letter_id = parcel.data.decode()
        found, _ = read(store, letter_part(letter_id), DOCUMENT, dict[str, Any])
        letter, _ = read(store, letter_part(letter_id), LETTER, Letter)
        if documents and found and letter:
            found = found if letter.redacted else redacted(found, letter.secrets(store))
            documents.put(letter_id, found | {"created_at": datetime.fromtimestamp(found["created_at"], UTC)})
            if not store.read([KeyRange(letter_part(letter_id), DOCUMENT)]):  # erased meanwhile
                documents.delete(letter_id)

    return {AUDIT: audit, FIRESTORE: document}
