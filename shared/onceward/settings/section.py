"""What every section of the settings is made of, and how a field is tied to its variable."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _split(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


CommaList = Annotated[list[str], BeforeValidator(_split)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PositiveSeconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    """A field's variable is `ONCEWARD_` and its name. The section's own name is no part of it."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, validate_by_name=True)

    @classmethod
    def variables(cls) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each variable's name, with the path to its field."""
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                yield from ((variable, (name, *path)) for variable, path in field.default.variables())
            else:
                yield str(field.validation_alias or f"ONCEWARD_{name.upper()}"), (name,)

    @classmethod
    def _over_environment(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, with the environment's value for each field that it leaves out. Empty means unset."""
        environment = {name.upper(): value for name, value in os.environ.items() if value}
        values = {
            name: value.model_dump(exclude_unset=True) if isinstance(value, Section) else value
            for name, value in given.items()
        }
        for variable, (name, *inner) in cls.variables():
            if variable not in environment:
                continue
            if not inner:
                values.setdefault(name, environment[variable])
            elif isinstance(section := values.get(name, {}), Mapping):
                values[name] = {inner[0]: environment[variable], **section}
        return values
