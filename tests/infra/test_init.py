"""`onceward init`."""

import json
from pathlib import Path

import pytest

from onceward.cloud_run import scaffold, upgrades
from tests.support.commands import records, refusal


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "langgraph.json").write_text('{"graphs": {}}')
    return tmp_path


def init():
    return {record["file"]: record["outcome"] for record in records("init --json")}


def test_it_overwrites_no_file_of_the_users_and_says_what_differs(project):
    (project / "cloudbuild.yaml").write_text("mine")
    (project / ".gitignore").write_text("mine")
    (project / ".dockerignore").symlink_to(project / "elsewhere")
    kept = {"cloudbuild.yaml": "differs", ".dockerignore": "differs"}
    assert {name: outcome for name, outcome in init().items() if outcome != "written"} == kept
    assert (project / "cloudbuild.yaml").read_text() == (project / ".gitignore").read_text() == "mine"
    assert not (project / "elsewhere").exists()

    main = project / "infra/main.tf"
    main.write_bytes(main.read_bytes().replace(b"\n", b"\r\n"))
    assert {name: outcome for name, outcome in init().items() if outcome != "same"} == kept


def write(project, files):
    for name, content in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(content.encode())


@pytest.fixture
def first_release(project):
    """The Python files of a project that the first release's `init` made."""
    files = json.loads(Path(__file__).with_name("init_0.1.0.json").read_bytes())
    write(project, files | {"infra/vendor/onceward-0.1.0-py3-none-any.whl": "old"})
    return files


def test_it_upgrades_a_project_of_the_first_release(project, first_release):
    write(project, {"jobs/sweep/main.py": first_release["jobs/sweep/main.py"].replace("\n", "\r\n")})
    outcomes, template = init(), scaffold.template()
    assert {outcomes[name] for name in first_release} == {"upgraded"}
    assert {name: (project / name).read_bytes() for name in template} == template
    [wheel] = (project / "infra/vendor").iterdir()
    assert wheel.read_bytes() == scaffold.wheel(template)[1]
    assert set(init().values()) == {"same"}


def test_in_an_edited_file_it_changes_only_the_lines_that_would_fail(project, first_release):
    write(project, {name: text + "# mine\n" for name, text in first_release.items()})
    outcomes = init()
    assert {outcomes[name] for name in first_release} == {"mended"}
    for name in first_release:
        text = (project / name).read_text()
        assert text.endswith("# mine\n")
        for line in text.splitlines():
            if line.strip().startswith("from onceward"):
                exec(line.strip(), {})
    assert "onceward[google] @" in (project / "infra/image.py").read_text()
    outcomes = init()
    assert {outcomes[name] for name in first_release} == {"differs"}


def test_a_later_release_upgrades_what_this_one_wrote_unless_it_was_edited(project, monkeypatch):
    init()
    (project / "infra/setup.sh").chmod(0o755)
    write(project, {"infra/run.tf": "mine"})
    later = {name: content + b"# later\n" for name, content in scaffold.template().items()}
    monkeypatch.setattr(scaffold, "template", lambda: later)
    assert {name: it for name, it in init().items() if it != "upgraded"} == {"infra/run.tf": "differs"}
    assert (project / "infra/run.tf").read_text() == "mine"
    assert (project / "infra/setup.sh").read_bytes() == later["infra/setup.sh"]
    assert (project / "infra/setup.sh").stat().st_mode & 0o111


def test_an_older_wheel_is_replaced_and_a_newer_one_stops_it(project):
    newer = "infra/vendor/onceward-99.0-py3-none-any.whl"
    write(project, {newer: "new"})
    assert "the newer Onceward 99.0" in refusal("init")
    assert not (project / "cloudbuild.yaml").exists()

    (project / newer).rename(project / newer.replace("99.0", "0.0.1"))
    init()
    assert [path.name for path in (project / "infra/vendor").iterdir()] == [scaffold.wheel({})[0]]


def test_a_damaged_record_is_named(project):
    write(project, {upgrades.RECORD: "<<<<<<< HEAD"})
    assert f"{upgrades.RECORD} is not a JSON object" in refusal("init")


def test_it_does_not_mix_with_other_terraform(project):
    (project / "infra").mkdir()
    (project / "infra/network.tf").touch()
    assert "other Terraform" in refusal("init")
    assert not (project / "cloudbuild.yaml").exists()


def test_it_needs_a_langgraph_json(project):
    (project / "langgraph.json").unlink()
    assert "has no langgraph.json" in refusal("init")
    assert list(project.iterdir()) == []
