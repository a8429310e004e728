"""`archive`, `restore` and `delete`."""

import logging
import sys

import click

from onceward.cli import output
from onceward.cli.options import graph_option, open_app
from onceward.util.text import escaped


@click.command()
@click.option("--older-than", type=float, metavar="DAYS", help="By default ONCEWARD_RETENTION_DAYS, or 30.")
@click.option("--dry-run", is_flag=True, help="Count the threads, and change nothing.")
@graph_option
@output.json_option
def archive(older_than: float | None, dry_run: bool, specs: tuple[str, ...], as_json: bool) -> None:
    """Move finished threads, and the old history of those in use, to the archive."""
    output.divert_prints()
    output.show_logs(logging.INFO)
    outcome = open_app(specs).archive(older_than, dry_run=dry_run)
    output.details(output.fields(outcome), as_json=as_json)
    if dry_run:
        output.note("This was a dry run: nothing has changed.")
    if outcome.failed:
        sys.exit(1)


@click.command()
@click.argument("thread")
@output.json_option
def restore(thread: str, as_json: bool) -> None:
    """Bring all of THREAD's history back from the archive."""
    restored = open_app().restore(thread)
    if as_json:
        output.emit({"thread_id": thread, "restored": restored})
    else:
        output.note(
            f"Restored thread {thread!r}." if restored else f"Nothing of thread {thread!r} is archived."
        )


@click.command()
@click.argument("thread")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@output.json_option
def delete(thread: str, yes: bool, as_json: bool) -> None:
    """Erase THREAD for good: its state, its archive copies, its effects' results and its dead letters."""
    output.show_logs(logging.WARNING)
    if sys.stdin.isatty() and not yes:
        click.confirm(escaped(f"Erase thread {thread!r} for good?"), abort=True, err=True)
    open_app().delete(thread)
    if as_json:
        output.emit({"thread_id": thread, "deleted": True})
    else:
        output.note(f"Deleted thread {thread!r}.")
