import json
import os

import pytest

from onceward.app import App
from onceward.cli import COMMANDS
from onceward.storage.ports import Unavailable
from tests.support.commands import onceward, records, refusal


def start(text, verb="run", graph="agent", more="", **options):
    return records(f"{verb} {graph} --json --input '{json.dumps({'text': text})}' {more}", **options)[0]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert command in onceward("--help").stdout
    assert "Usage:" in onceward(f"{command} --help").stdout


def test_run_prints_only_the_record(listed):
    run = start("hi", more="""--thread-id t --metadata '{"vip": true}'""")
    assert (run["thread_id"], run["status"], run["metadata"]) == ("t", "done", {"vip": True})
    assert run["values"]["receipt"] == {"text": "hi"}
    assert records("show t --json") == [run | {"effects": []}]


def test_run_does_not_wait_for_other_runs(listed):
    start("later", "submit", more="--delay 3600")
    assert start("now")["status"] == "done"


def test_submit_then_work(listed):
    first = start("a", "submit", more="--request-id r")
    assert start("a", "submit", more="--request-id r") == first
    assert "'r'" in refusal("""submit agent --input '{"text": "b"}' --request-id r""")
    assert not (listed / "firsts").exists()
    onceward("work --until-idle")
    assert [(run["thread_id"], run["status"]) for run in records("list --json")] == [
        (first["thread_id"], "done")
    ]


def test_an_answer_typed_twice_does_not_answer_the_next_question(listed):
    [one] = start("ask", more="--thread-id t")["interrupts"]
    assert one["id"] in onceward("show t").stdout
    assert "ID=VALUE" in refusal("resume t --answer yes")
    assert "not JSON" in refusal(f"resume t --answer {one['id']}=False")
    [two] = records(f"resume t --answer {one['id']}=false")[0]["interrupts"]
    assert records(f"resume t --answer {one['id']}=false")[0]["interrupts"] == [two]
    [run] = records(f"resume t --answer {two['id']}=a=b")
    assert run["values"]["answer"] == [False, "a=b"]


def test_a_dead_run_exits_1_and_can_be_retried(listed):
    run = start("fail", more="--thread-id t", code=1)
    assert run["status"] == "dead" and "RuntimeError" in str(run["error"])
    (listed / "mended").touch()
    assert records("retry t")[0]["status"] == "done"
    assert (listed / "firsts").read_text() == "x"


def test_cancel_and_if_busy(listed):
    start("ask", more="--thread-id t")
    refusal("""submit agent --input '{"text": "b"}' --thread-id t --if-busy reject""")
    assert records("cancel t --json")[0]["status"] == "cancelled"


def test_the_command_offered_for_an_answer_works_as_printed(loose):
    said = onceward("""run agent.py:graph --input '{"text": "ask"}' --thread-id 'order 1'""").stderr
    [run] = records(said.partition("To answer: onceward ")[2].strip())
    assert run["interrupts"][0]["value"] == "two?"


def test_a_graph_given_by_path_must_be_named_again(loose, project):
    [question] = start("ask", graph="agent.py:graph", more="--thread-id t")["interrupts"]
    answer = f"resume t --answer {question['id']}=1"
    assert "--graph" in refusal(answer)
    assert records("list --json")[0]["status"] == "waiting"
    records(f"{answer} --graph agent.py:graph --no-wait")
    assert "project/agent.py:graph" in refusal("work --until-idle")
    project({"langgraph.json": '{"graphs": {"agent": "./agent.py:graph"}}'})
    onceward("work --until-idle")
    assert records("show t --json")[0]["interrupts"][0]["value"] == "two?"


def test_a_worker_leaves_other_graphs_runs_alone(loose, project):
    project({"other.py": (loose / "agent.py").read_text()})
    start("a", "submit", "agent.py:graph")
    assert "Leaving some runs alone" in onceward("work --until-idle --graph other.py:graph").stderr
    assert [(run["status"], run["steps"]) for run in records("list --json")] == [("running", 0)]


def test_list_filters_and_pages(listed, monkeypatch):
    monkeypatch.setattr("onceward.cli.paging._PAGE", 2)
    for name in "abcde":
        start("x", "submit", more=f"--thread-id {name}")
    onceward("cancel c")
    assert [run["thread_id"] for run in records("list --json --limit 0 --status running")] == list("edba")
    few = onceward("list --limit 3")
    assert len(few.stdout.splitlines()) == 4 and "more than 3" in few.stderr
    assert records("list --json --graph other") == []


def test_threads_are_searched_and_a_run_has_its_group(listed, monkeypatch):
    monkeypatch.setattr("onceward.cli.paging._PAGE", 2)
    for name in "abc":
        App().threads.create(name, {"user": "ada" if name != "b" else "bo"})
    assert start("x", more="--thread-id a --group acme")["group"] == "acme"
    assert [it["thread_id"] for it in records("threads --json")] == list("acb")
    [found] = records("""threads --json --status empty --metadata '{"user": "ada"}'""")
    assert (found["thread_id"], found["metadata"]) == ("c", {"user": "ada"})
    assert "has no run yet" in refusal("show c")
    assert "Threads upgraded: 0" in onceward("migrate --threads").stderr


def test_who_acted_and_why_is_recorded_and_shown(listed, monkeypatch):
    monkeypatch.setenv("LOGNAME", "dana")
    [question] = start("ask", more="--thread-id t")["interrupts"]
    onceward(f"resume t --answer {question['id']}=1 --by lee --why checked")
    onceward("""update t --values '{"text": "ask"}'""")
    onceward("cancel t --why 'a duplicate'")
    assert [(it["action"], it["by"], it["why"]) for it in records("show t --json")[0]["actions"]] == [
        ("resumed", "lee", "checked"),
        ("updated", "dana", ""),
        ("cancelled", "dana", "a duplicate"),
    ]
    assert "a duplicate" in onceward("show t").stdout


def test_a_bad_row_stops_the_file_before_anything_is_submitted(listed):
    assert "-, line 3: pid" in refusal("submit agent --file -", stdin="text,pid\na,1\nb,two\n")
    assert records("list --json") == []


def test_a_file_again_starts_only_its_new_rows(listed, project):
    project({"a.csv": "\ufefftext\r\n007\r\n007\r\n", "b.jsonl": '{"text": "new"}\n{"text": "007"}\n'})
    first = records("run agent --file a.csv")
    assert [run["values"]["text"] for run in first] == ["007", "007"]
    assert records("run agent --file a.csv") == first
    assert "1 new of 2 rows" in onceward("run agent --file b.jsonl").stderr
    assert (listed / "firsts").read_text() == "xxx"
    assert "2 new of 2 rows" in onceward("submit agent --file a.csv --batch tuesday").stderr


def test_a_number_saved_another_way_is_the_same_row(listed):
    first, again = (onceward("submit agent --file -", stdin=f'{{"answer": {n}}}') for n in ("12.0", "12"))
    assert first.stdout == again.stdout and "0 new of 1" in again.stderr


def test_a_row_that_a_spreadsheet_mangled_is_neither_started_again_nor_skipped(listed):
    onceward("submit agent --file -", stdin="text\n007\n")
    assert "line 2: thread" in refusal("submit agent --file -", stdin="text\n7\n")
    assert len(records("list --json")) == 1


def test_a_row_that_the_runtime_would_refuse_is_found_first(listed):
    assert "line 3: thread_id" in refusal(
        "submit agent --file -", stdin=f"text,thread_id\na,t\nb,{'t' * 600}\n"
    )
    assert records("list --json") == []


@pytest.mark.parametrize("depth", [300, 600, 5000])
def test_deep_nesting_is_a_bad_row(listed, depth):
    assert "line 1: " in refusal(
        "submit agent --file -", stdin='{"answer": ' + "[" * depth + "]" * depth + "}"
    )


def test_another_encoding_is_named_not_guessed(listed, project):
    project({"a.csv": "text\ncafé\n".encode("cp1252")})
    assert "--encoding" in refusal("run agent --file a.csv")
    assert records("run agent --file a.csv --encoding cp1252")[0]["values"]["text"] == "café"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run nope --input {}", "no graph 'nope' (known: agent)"),
        ("run nope.py:graph --input {}", "no such file"),
        ("run agent.py --input {}", "path.py:variable"),
        ("run broken.py:graph --input {}", "broken.py:1: ZeroDivisionError"),
        ("run agent", "either --input"),
        ("run agent --input {", "--input is not JSON"),
        ("run agent --input 3", "expected an object"),
        ("run agent --input {} --config []", "--config must be a JSON object"),
        ("run agent --input {} --delay -1", "delay"),
        ("run agent --file nope.csv", "cannot read nope.csv"),
        ("run agent --file - --encoding nope", "--encoding nope"),
        ("run agent --file - --thread-id t", "does not go with --file"),
        *[(f"{verb} nobody", "nobody") for verb in ("show", "resume", "retry", "cancel")],
    ],
)
def test_a_mistake_gets_one_line(listed, project, line, said):
    project({"broken.py": "1 / 0"})
    assert said in refusal(line)


def test_a_bad_setting_gets_one_line(listed):
    os.environ["ONCEWARD_LEASE_SECONDS"] = "soon"
    assert "ONCEWARD_LEASE_SECONDS" in refusal("list")


def test_a_service_that_is_down_gets_one_line(listed, monkeypatch):
    def down(*_, **__):
        raise Unavailable("Spanner:\ndeadline exceeded")

    monkeypatch.setattr(App, "runs", down)
    assert "did not answer" in refusal("list")


def test_users_text_cannot_steer_the_terminal(listed):
    text = "fail\x1b]0;title\x07\x9b2J\u202e\x7f\r"
    run = onceward(f"run agent --thread-id t --input '{json.dumps({'text': text})}'", code=1)
    assert json.loads(run.stdout)["values"]["text"] == text
    for printed in (run.output, onceward("show t").output, onceward("list").output):
        assert printed.replace("\n", "").isprintable()


def test_upkeep_needs_no_graph(project):
    assert "up to date" in onceward("migrate").stderr
    assert not any(records("sweep --json")[0].values())
    assert onceward("list").stderr == "No runs.\n"
