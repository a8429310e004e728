"""An effect's name scopes its business keys, so it must not depend on how its file was imported."""

import importlib.util
import sys

import pytest

import onceward
from onceward.effects.spec import declared
from onceward.errors import Refused

SOURCE = "import onceward\n@onceward.effect(key=str)\ndef charge(order): ...\n"


@pytest.fixture
def load(monkeypatch):
    def load(file, module_name):
        file.parent.mkdir(exist_ok=True)
        file.write_text(SOURCE)
        spec = importlib.util.spec_from_file_location(module_name, file)
        monkeypatch.setitem(sys.modules, module_name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.charge.__onceward_effect__.name

    return load


def test_one_file_gives_one_name(load, tmp_path):
    assert {load(tmp_path / "till.py", name) for name in ("till", "shop.till", "__main__")} == {"till.charge"}


def test_two_files_cannot_share_business_keys_by_accident(load, tmp_path):
    load(tmp_path / "books" / "desk.py", "books.desk")
    with pytest.raises(Refused, match="give one of them name="):
        load(tmp_path / "toys" / "desk.py", "toys.desk")


def test_a_plain_effect_does_not_displace_one_with_an_undo():
    first = onceward.effect(name="displaced", undo=lambda: None)(lambda: None)
    onceward.effect(name="displaced")(lambda: None)
    assert declared["displaced"] is first.__onceward_effect__
