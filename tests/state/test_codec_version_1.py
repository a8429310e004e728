"""What version 0.1 wrote to codec_version_1.json still holds. Never write that file again."""

import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from ormsgpack import Ext, packb

from onceward.errors import Unstorable
from onceward.heal import Repair, Result, Unhealed
from onceward.state.codec import decode, fingerprint, forms, own_classes
from onceward.state.codec.failures import StoredError, Unkept
from tests.state.test_codec import VALUES

FILE = Path(__file__).with_name("codec_version_1.json")
FROZEN = json.loads(FILE.read_text())
RENAMED = {"Question": "HealingInput", "Outcome": "HealingOutput", "State": "HealingState"}
READER = """
import json, sys
from onceward.state.codec import decode

for data in json.load(open(sys.argv[1]))["classes"].values():
    value = decode(bytes.fromhex(data), name="key")
    cls = value if isinstance(value, type) else type(value)
    assert getattr(sys.modules[cls.__module__], cls.__name__) is cls
    print(cls.__name__)
"""


def test_fingerprints_are_the_same():
    pinned = FROZEN["fingerprints"]
    assert [fingerprint(value, name="key").hex() for value in VALUES[: len(pinned)]] == pinned


def test_an_exception_keeps_its_fingerprint_though_more_of_it_is_now_stored():
    error = ValueError("bad", np.zeros(2), [np.float32(1)])
    assert fingerprint(error, name="key").hex() == "b50939eb08a16c3cd733c644175c2b18"


def test_our_own_classes_load_in_a_process_that_has_imported_none_of_them():
    done = subprocess.run([sys.executable, "-c", READER, FILE], capture_output=True, text=True)
    names = [name.partition(":")[2] for name in FROZEN["classes"]]
    assert done.stdout.split() == [RENAMED.get(name, name) for name in names], done.stderr


def test_those_classes_have_no_namesakes_so_that_they_can_move():
    names = [name.partition(":")[2] for name in FROZEN["classes"]]
    homes = {name: own_classes._homes()[RENAMED.get(name, name)] for name in names}
    assert {name: found for name, found in homes.items() if len(found) != 1} == {}


def test_healing_results_and_stand_ins_load_whole():
    result, unhealed, stand_in = decode(bytes.fromhex(FROZEN["healing"]), name="key")
    assert result == Result(5, "cache", datetime.min, [Repair("unit", "kg", 1, 2)])
    assert (type(unhealed), unhealed.history, type(unhealed.client)) == (Unhealed, [{"tool": "t"}], Unkept)
    assert (type(stand_in), stand_in.kind, str(stand_in)) == (StoredError, "a.B", "why")


def test_the_module_of_an_own_class_does_not_matter_but_its_kind_does():
    def stored(name):
        return packb([1, Ext(forms.TYPE, packb(["class", name]))])

    assert decode(stored("onceward.anywhere.at_all:Result"), name="key") is Result
    with pytest.raises(Unstorable, match="App is not a class that can be stored"):
        decode(stored("onceward.app:App"), name="key")
    with pytest.raises(Unstorable, match="Nothing is not loaded"):
        decode(stored("onceward.app:Nothing"), name="key")
