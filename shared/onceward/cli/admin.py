"""`migrate` and `sweep`."""

import click

from onceward.cli import output
from onceward.cli.options import open_app


@click.command()
def migrate() -> None:
    """Create or upgrade the database's schema. Safe to repeat."""
    open_app().migrate()
    output.note("The schema is up to date.")


@click.command()
@output.json_option
def sweep(as_json: bool) -> None:
    """Wake the runs that are overdue and send the alerts that are due, as the scheduled sweep does."""
    output.details(open_app().sweep()._asdict(), as_json=as_json)
