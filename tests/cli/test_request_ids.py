from tests.dead_letters.test_commands import GRAPH
from tests.support import projects
from tests.support.commands import records, refusal

project = projects.project


def test_a_file_repeats_with_the_same_config_and_is_refused_with_another(project):
    graphs = '{"graphs": {"shop": "./till.py:graph"}}'
    project({"till.py": GRAPH, "langgraph.json": graphs, "rows.csv": "text\na\n"})
    command = """run shop --file rows.csv --config '{"configurable": {"user": "%s"}}'"""
    assert records(command % "ann")[0]["run_id"] == records(command % "ann")[0]["run_id"]
    assert "another config or context" in refusal(command % "bob")
