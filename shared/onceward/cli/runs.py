"""`show`, `list`, `resume`, `retry` and `cancel`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onceward.cli import output
from onceward.cli.options import graph_option, json_object, open_app, threads_option
from onceward.cli.work import embedded, finish, require_graph, unknown
from onceward.errors import OncewardError, Refused
from onceward.util.typed_json import strict_json

if TYPE_CHECKING:
    from onceward.app import App
    from onceward.runs.views import Run

_STATUSES = ("running", "waiting", "done", "dead", "cancelled")
_PAGE = 500

_no_wait = click.option("--no-wait", is_flag=True, help="Leave the run to the workers, and exit.")


def record(app: "App", run: "Run") -> dict[str, Any]:
    try:
        state = {"values": run.values, "interrupts": [{"id": q.id, "value": q.value} for q in run.interrupts]}
    except OncewardError as error:
        if run.graph in app.graphs:
            raise
        output.note(f"The state cannot be shown ({error}), as {unknown(run.graph)}")
        state = {"values": None, "interrupts": []}
    return {
        "thread_id": run.thread_id,
        "status": run.status,
        **state,
        **output.fields(run, "position", "number"),
    }


@click.command()
@click.argument("thread")
@click.option("--run", "run_id", metavar="RUN_ID", help="An earlier run of the thread.")
@graph_option
@output.json_option
def show(thread: str, run_id: str | None, specs: tuple[str, ...], as_json: bool) -> None:
    """Show THREAD's latest run, with its state, its open questions and its effects."""
    output.divert_prints()
    app = open_app(specs)
    run = app.get(thread, run_id)
    effects = [output.fields(effect) for effect in app.effects(thread, run.run_id)]
    fields = record(app, run)
    if as_json:
        output.emit(fields | {"effects": effects})
        return
    values, questions = output.plain(fields.pop("values")), fields.pop("interrupts")
    output.details(fields, as_json=False)
    if values:
        output.say("")
        state = values if isinstance(values, dict) else {"value": values}
        output.table(
            [{"state": key, "value": state[key]} for key in state], ["state", "value"], as_json=False
        )
    if questions:
        output.say("")
        output.table([{"question": q["id"], **q} for q in questions], ["question", "value"], as_json=False)
    if effects:
        output.say("")
        output.table(
            [{"effect": e["name"], **e} for e in effects],
            ["effect", "state", "sends", "id", "reason"],
            as_json=False,
        )


@click.command("list")
@click.option("--status", type=click.Choice(_STATUSES))
@click.option("--graph", metavar="NAME", help="Only this graph's runs.")
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="0 lists them all.")
@output.json_option
def list_runs(status: Any, graph: str | None, limit: int, as_json: bool) -> None:
    """List runs, newest first."""
    app = open_app()
    if graph and ".py:" in graph and graph not in app.graphs and Path(graph.rpartition(":")[0]).is_file():
        graph = app.graphs.add(graph)

    def summaries() -> Iterator[dict[str, Any]]:
        after, listed = None, 0
        while page := app.runs(status, graph, min(_PAGE, limit + 1 - listed) if limit else _PAGE, after):
            for summary in page:
                if limit and listed == limit:
                    output.note(f"There are more than {limit:,}: raise --limit, or pass 0 for all.")
                    return
                listed += 1
                yield output.fields(summary, "position", "number")
            after = page[-1]

    output.table(
        summaries(),
        ["thread_id", "graph", "status", "steps", "updated_at"],
        as_json=as_json,
        empty="No runs.",
    )


@click.command()
@click.argument("thread")
@click.option(
    "--answer", "pairs", multiple=True, metavar="ID=VALUE", help="VALUE is JSON, or else plain text."
)
@click.option("--answers", metavar="JSON", callback=json_object, help="An object of answers by question id.")
@_no_wait
@threads_option
@graph_option
@output.json_option
def resume(thread: str, pairs: tuple[str, ...], answers: dict[str, Any] | None, **options: Any) -> None:
    """Answer THREAD's questions, or pass its breakpoint, and work until it rests again.

    An answer names its question's id, so typing the command twice cannot answer the next question.
    """
    answers = answers or {}
    for pair in pairs:
        question, equals, text = pair.partition("=")
        if not equals:
            raise Refused(f"--answer takes ID=VALUE: `onceward show {thread}` lists the questions' ids")
        if question in answers:
            raise Refused(f"question {question} is answered twice")
        answers[question] = _answer(text)
    _continue(thread, lambda app: app.resume(thread, answers or None), **options)


def _answer(text: str) -> Any:
    try:
        return strict_json.decode(text)
    except (ValueError, RecursionError):
        # As text these would all be true, and a refusal would read as an approval.
        if text.strip().lower() in ("true", "false", "none", "null") or text.lstrip().startswith(("{", "[")):
            raise Refused(
                f"the answer {text} is not JSON: write true, false, null, or quote it as JSON does"
            ) from None
        return text


@click.command()
@click.argument("thread")
@_no_wait
@threads_option
@graph_option
@output.json_option
def retry(thread: str, **options: Any) -> None:
    """Continue THREAD's dead run from its last step, and work until it rests. Effects keep their keys."""
    _continue(thread, lambda app: app.retry(thread), **options)


def _continue(
    thread: str,
    act: Callable[["App"], "Run"],
    no_wait: bool,
    threads: int,
    specs: tuple[str, ...],
    as_json: bool,
) -> None:
    output.divert_prints()
    app = open_app(specs)
    if embedded(app) and not no_wait:
        require_graph(app, app.thread(thread).head.run.graph)
    run = act(app)
    if no_wait:
        output.emit(record(app, run))
    else:
        finish(app, [(thread, run.run_id)], threads, lambda run: output.emit(record(app, run)))


@click.command()
@click.argument("thread")
@click.option("--run", "run_id", metavar="RUN_ID", help="A run that is queued on the thread.")
@graph_option
@output.json_option
def cancel(thread: str, run_id: str | None, specs: tuple[str, ...], as_json: bool) -> None:
    """Cancel THREAD's unfinished run. Effects that were applied stay applied."""
    output.divert_prints()
    app = open_app(specs)
    run = app.cancel(thread, run_id)
    output.details(
        record(app, run) if as_json else {"thread_id": thread, "status": run.status}, as_json=as_json
    )
