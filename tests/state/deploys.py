"""Classes as they were before a deploy. Version 0.1 stored an instance of each, in codec_version_1.json."""

import sys
import textwrap
import types

PRELUDE = """
import attrs, dataclasses, enum, functools, pydantic, pydantic.v1, typing
from dataclasses import dataclass, field
from decimal import Decimal
from typing import *
from pydantic import *
calls = []
def graph(): return Order
"""
KINDS = {
    "model": "class Order(BaseModel):",
    "checked dataclass": "@pydantic.dataclasses.dataclass\nclass Order:",
    "dataclass": "@dataclass\nclass Order:",
    "slots": "@dataclass(slots=True, frozen=True)\nclass Order:",
    "named tuple": "class Order(NamedTuple):",
}
# Values that do not fit their annotations, in classes that no deploy has touched.
UNUSUAL = """
def doubled(number):
    calls.append(number)
    return number * 2

class Size(enum.Enum):
    SMALL = "s"

@dataclass
class Loose:
    number: int

class Derived(BaseModel):
    text: str

    @model_validator(mode="after")
    def count(self):
        calls.append(self)
        self.text = len(self.text)
        return self

class Order(BaseModel, use_enum_values=True):
    cents: Annotated[int, AfterValidator(doubled)]
    tags: str
    size: Size
    parsed: Json[list[int]]
    ratio: float
    parts: dict[str, list[tuple[int, Loose]] | None]
    derived: Derived
    note: str = None

    @field_validator("tags")
    @classmethod
    def split(cls, tags):
        calls.append(tags)
        return tags.split()

    @functools.cached_property
    def euros(self):
        return self.cents / 100

def make():
    order = Order(
        cents=1, tags="a b", size="s", parsed="[1]", ratio=0, parts={"a": [(1, Loose("07"))], "b": None},
        derived={"text": "abc"},
    )
    order.ratio = order.euros and 1
    return order
"""


def deploy(source):
    module = sys.modules["deployed"] = types.ModuleType("deployed")
    exec(PRELUDE + textwrap.dedent(source), vars(module))
    return module


def originals():
    """Each value, made while its own class is the deployed one."""
    for name, kind in KINDS.items():
        yield name, deploy(f"{kind} cents: int = 0").Order(cents=1250)
    yield "unusual", deploy(UNUSUAL).make()
