"""`migrate` and `sweep`."""

import click

from onceward.cli import output
from onceward.cli.options import open_app


@click.command()
@click.option("--threads", is_flag=True, help="Also upgrade every thread that an earlier release stored.")
def migrate(threads: bool) -> None:
    """Create or upgrade the database's schema. Safe to repeat."""
    upgraded = open_app().migrate(threads)
    output.note("The schema is up to date.")
    if upgraded:
        output.note(f"Threads upgraded: {upgraded.threads:,}.")
        if upgraded.left:
            raise click.ClickException(
                f"threads left: {upgraded.left:,}. An older worker is running them, or they cannot be read"
            )


@click.command()
@output.json_option
def sweep(as_json: bool) -> None:
    """Wake the runs that are overdue and send the alerts that are due, as the scheduled sweep does."""
    output.details(open_app().sweep()._asdict(), as_json=as_json)
