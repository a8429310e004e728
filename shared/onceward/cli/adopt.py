"""`onceward import`: adopts all the threads of a graph's own checkpointer."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from onceward.cli import output
from onceward.cli.options import json_object, open_app
from onceward.errors import OncewardError

_PROGRESS_SECONDS = 2


@click.command("import")
@click.argument("graph")
@click.option(
    "--thread", "thread_ids", multiple=True, metavar="ID", help="Only this thread. May be repeated."
)
@click.option("--config", metavar="JSON", callback=json_object, help="For a factory and for unfinished runs.")
@click.option("--context", metavar="JSON", callback=json_object, help="For unfinished runs.")
@output.json_option
def import_threads(
    graph: str,
    thread_ids: Sequence[str],
    config: dict[str, Any] | None,
    context: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Copy the threads of GRAPH's own checkpointer, with their history and pending interrupts.

    The old database is only read, and no node runs. It is safe to repeat, and to stop at any time.
    Exits 1 if a thread could not be adopted.
    """
    output.divert_prints()
    app = open_app()
    if graph not in app.graphs and ":" in graph:
        graph = app.graphs.add(graph)
    counts: Counter[str] = Counter()
    with app.adoption.importing(graph, config, context) as source:
        wanted = list(dict.fromkeys(thread_ids)) or source.thread_ids()
        output.note(f"Threads to look at: {len(wanted):,}.")
        shown_at = time.monotonic()
        for number, thread_id in enumerate(wanted, 1):
            record: dict[str, str] = {"thread_id": thread_id}
            try:
                record["outcome"] = source.adopt(thread_id)
            except OncewardError as error:
                record |= {"outcome": "failed", "error": str(error)}
                output.note(f"{thread_id}: {record['error']}")
            counts[record["outcome"]] += 1
            if as_json:
                output.emit(record)
            if time.monotonic() - shown_at >= _PROGRESS_SECONDS:
                shown_at = time.monotonic()
                output.note(f"{number:,} of {len(wanted):,}")
    adopted = (
        f"Adopted: {counts.pop('done', 0) + counts['waiting']:,} ({counts.pop('waiting', 0):,} waiting)."
    )
    rest = (f"{outcome.capitalize()}: {count:,}." for outcome, count in counts.items())
    (output.note if as_json else output.say)(" ".join([adopted, *rest]))
    if counts["failed"]:
        raise SystemExit(1)
