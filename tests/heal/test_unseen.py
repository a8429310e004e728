"""Replies that were model-written and model-labelled without sight of the rules, and that showed a fault."""

import json
from pathlib import Path

import pytest
from pydantic import Field, create_model

from tests.heal import unseen_schemas
from tests.heal.test_rules import check

CASES = [
    json.loads(line) for line in Path(__file__).with_name("unseen.jsonl").read_text("utf-8").splitlines()
]
# Nothing in this reply speaks against its 1,500 km swim. Only the schema can say what is possible.
BOUNDS = {"workouts-01": {"distance_km": (float, Field(le=1000))}}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_reply_gives_its_truth_or_is_refused(case):
    base = getattr(unseen_schemas, case["schema"])
    schema = create_model(case["schema"], __base__=base, **BOUNDS.get(case["id"], {}))
    verdict = check(schema, json.dumps(case["body"]), {name: name for name in case["asked"]}, **case["asked"])
    assert verdict.value == (case["truth"] and schema.model_validate(case["truth"])), case["why"]
