"""Walks a reply beside its schema: repairs what has one reading, and notes what Pydantic would miss."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from onceward.heal.results import Problem, Repair, shorten
from onceward.heal.rules import envelopes, units, words
from onceward.heal.rules.words import fold
from onceward.heal.shapes import NUMBERS, Field, Shape
from onceward.util.reading import Unreadable, dates, narrow, numbers

Path = tuple[str | int, ...]

MAX_PROBLEMS = 10
_DEEPEST_UNION = 8  # each level tries every member

encode = msgspec.json.Encoder(decimal_format="number").encode


def dotted(path: Path) -> str:
    return shorten(".".join(map(str, path)))


class _Context(NamedTuple):
    """What a record or an envelope says of all that is inside it."""

    labels: dict[str, Any]
    stems: set[str]
    """Its own quantities."""


def _context(record: dict[str, Any]) -> list[_Context]:
    labels = {key: entry for key, entry in record.items() if key == "calendar" or units.may_label(key)}
    return [_Context(labels, {units.in_name(key)[0] for key in record})] if labels else []


class ReplyReader:
    def __init__(self, asked: Mapping[Path, Any], unions: int = 0) -> None:
        self.asked = asked
        self.matched = {path[:-1] for path in asked}
        self.unions = unions
        self.outer: list[_Context] = []
        """The records around the value being read that may give its unit or calendar."""
        self.repairs: list[Repair] = []
        self.problems: list[Problem] = []

    def read(self, shape: Shape, value: Any, path: Path = ()) -> Any:
        """The value as the schema should see it. It means nothing once there are `problems`."""
        if len(self.problems) >= MAX_PROBLEMS or (value is None and shape.nullable):
            return value
        depth = len(self.outer)
        try:
            if shape.kind == "record":
                return self._record(shape, value, path)
            if shape.kind == "other" or shape.reshapes:
                return _untouched(shape, value)
            if shape.kind == "union":
                return self._union(shape, value, path)
            if shape.parts:
                return self._collection(shape, value, path)
            if isinstance(value, list) and len(value) == 1:
                value = self._repaired("shape", path, value, value[0])
            return self._leaf(shape, value, path)
        except Unreadable as error:
            self._refuse(error, path, value)
            return value
        finally:
            del self.outer[depth:]

    def _refuse(self, error: Unreadable, path: Path, value: Any) -> None:
        self.problems.append(Problem(error.kind, dotted(path), str(error), shorten(value)))

    def _repaired(self, kind: str, path: Path, before: Any, after: Any) -> Any:
        if type(before) is not type(after) or before != after:
            self.repairs.append(Repair(kind, dotted(path), _plain(before), _plain(after)))
        return after

    def _leaf(self, shape: Shape, value: Any, path: Path) -> Any:
        match shape.kind:
            case "date":
                return self._repaired("date_format", path, value, dates.read_date(value, self._calendar()))
            case "datetime":
                return self._repaired("date_format", path, value, dates.read_moment(value, self._calendar()))
            case "choice":
                choice = words.read_choice(float(value) if type(value) is Decimal else value, shape.choices)
                return (
                    choice if type(value) is Decimal else self._repaired("enum_mismatch", path, value, choice)
                )
            case "bool":
                return self._repaired("type_mismatch", path, value, words.read_truth(value))
            case "str":
                return self._text(shape, value, path)
        if shape.unit and not _is_number(shape, value):
            amount = units.read_quantity(value, shape.unit, [units.Named(shape.unit)])
            return self._repaired("unit_mismatch", path, value, _fit(shape, amount))
        if _is_number(shape, value):
            return _fit(shape, numbers.read_number(Decimal(value) if isinstance(value, str) else value))
        return self._repaired("number_format", path, value, _fit(shape, numbers.read_number(value)))

    def _calendar(self) -> str | None:
        return next(
            filter(None, (dates.other_calendar(outer.labels.get("calendar")) for outer in self.outer)), None
        )

    def _text(self, shape: Shape, value: Any, path: Path) -> Any:
        asked = self.asked.get(path)
        if isinstance(asked, str) and value != asked and _spells(shape, value, asked):
            return self._repaired("identity", path, value, asked)
        if not isinstance(value, str):  # a number has lost its leading zeros
            raise Unreadable("type_mismatch", "expected text")
        if value != (tidy := narrow(value)) and not shape.accepts(encode(value)):
            return self._repaired("text_format", path, value, tidy) if tidy else value
        return value

    def _collection(self, shape: Shape, value: Any, path: Path) -> Any:
        item = shape.parts[0]
        if shape.kind == "map":
            if not isinstance(value, dict):
                raise Unreadable("shape", "expected an object")
            if not path:
                envelopes.check_success(value, (), outermost=False)
            return {key: self.read(item, entry, (*path, key)) for key, entry in value.items()}
        while shape.kind == "list" and isinstance(value, dict):
            if item.kind == "record" and _is_record(item, value):
                self._repaired("shape", path, "one object", "a list")
                value = [value]
                break
            envelopes.check_success(value, (), outermost=True)
            keys = [key for key, entry in value.items() if not envelopes.is_own_status(key, entry)]
            if len(keys) != 1 or envelopes.is_aside(keys[0]):  # other keys may say that there are more pages
                break
            self._repaired("shape", path, f"inside {keys[0]}", "unwrapped")
            value = value[keys[0]]
        if not isinstance(value, list) or (shape.kind == "tuple" and len(value) != len(shape.parts)):
            raise Unreadable("shape", "expected a list")
        return [
            self.read(shape.parts[n] if shape.kind == "tuple" else item, entry, (*path, n))
            for n, entry in enumerate(value)
        ]

    def _union(self, shape: Shape, value: Any, path: Path) -> Any:
        if self.unions >= _DEEPEST_UNION:
            return _untouched(shape, value)
        found: dict[bytes, tuple[Any, list[Repair]]] = {}
        doubts: list[Problem] = []
        clean = []
        for member in shape.parts:
            trial = ReplyReader(self.asked, self.unions + 1)
            trial.outer = self.outer
            reading = trial.read(member, value, path)
            if trial.problems:
                doubts += trial.problems
                if member.kind == "record" and member.accepts(encode(value)):  # Pydantic may pick it
                    raise Unreadable(trial.problems[0].kind, trial.problems[0].message)
            elif member.accepts(document := encode(reading)):
                if trial.repairs:
                    found[document] = reading, trial.repairs
                else:  # members know different keys, and Pydantic needs them all to pick the best
                    clean.append({**value, **reading} if member.kind == "record" else reading)
        if clean:
            return clean[0] if len(clean) == 1 else value
        if len(found) != 1:
            raise Unreadable(
                "shape", f"fits no single type of the union{f' ({doubts[0]})' if doubts else ''}"
            )
        reading, repairs = found.popitem()[1]
        self.repairs += repairs
        return reading

    def _record(self, shape: Shape, value: Any, path: Path) -> Any:
        if path and not self.outer and path not in self.matched and _is_plainly_right(shape, value):
            return value
        if shape.reshapes and not (isinstance(value, dict) and _is_record(shape, value)):
            if isinstance(value, dict):
                envelopes.check_success(value, shape.folded, outermost=not path)
            return _untouched(shape, value)
        record = self._unwrap(shape, value, path)
        strangers = {key: entry for key, entry in record.items() if key not in shape.keys}
        envelopes.check_success(strangers, shape.folded, outermost=not path)
        read: dict[str, Any] = {}
        used: set[str] = set()
        absent = []
        depth, context = len(self.outer), _context(record)
        for field in shape.fields:
            here = (*path, field.name)
            read.update((root, _untouched(shape, record[root])) for root in field.roots if root in record)
            keys = [key for key in field.keys if key in record][:1] + _respelled(field, strangers)
            try:
                if len(keys) > 1 and len({repr(record[key]) for key in keys}) > 1:
                    raise Unreadable("duplicate_key", "two spellings of the key hold different values")
                if field.unit and not field.shape.reshapes and field.keys:
                    amount, sources = self._quantity(shape, field, record, keys[:1], here)
                    if sources:
                        read[field.keys[0]] = amount
                        used.update(keys, sources)
                        continue
            except Unreadable as error:
                self._refuse(error, here, record[keys[0]] if keys else strangers)
                continue
            if keys:
                key = (
                    keys[0] if keys[0] in field.keys else self._repaired("key", here, keys[0], field.keys[0])
                )
                self.outer += context
                read[key] = self.read(field.shape, record[keys[0]], here)
                del self.outer[depth:]
                used.update(keys)
            elif not field.required and not any(root in record for root in field.roots):
                absent.append(field)
        left = {key: entry for key, entry in strangers.items() if key not in used}
        for field in () if shape.reshapes else absent:
            for key in _renamings(field, left)[:1]:
                doubt = Unreadable("renamed_field", "it is absent, and an undeclared key may hold it")
                self._refuse(doubt, (*path, field.name), {key: left[key]})
        return {**_untouched(shape, left), **read} if shape.keeps_extras else read

    def _quantity(
        self, shape: Shape, field: Field, record: dict[str, Any], keys: list[str], path: Path
    ) -> tuple[Any, list[str]]:
        """A field with a unit, and the keys that it was read from. None are named if it is absent."""
        unit = str(field.unit)
        labels = dict(units.labels(record, field.stem, unit))
        for outer in reversed(self.outer):
            if not labels and not (field.stem in outer.stems and units.in_name(field.name)[1]):
                labels = dict(units.labels(outer.labels, field.stem, unit))
        if field.stem.endswith(unit.lower()):  # the schema's own `currency` does not speak of `fee_usd`
            labels = {k: v for k, v in labels.items() if not (k in shape.keys and units.is_currency(k))}
        foreign = [key for key, label in labels.items() if not units.same(label, unit)]
        if keys and (record[keys[0]] is None or (not foreign and _is_number(field.shape, record[keys[0]]))):
            if keys[0] not in field.keys:
                self._repaired("key", path, keys[0], field.keys[0])
            return self.read(field.shape, record[keys[0]], path), keys
        others = [
            key
            for key, entry in record.items()
            if key not in shape.keys and entry is not None and units.in_name(key)[0] == field.stem
        ]
        if not (sources := list(dict.fromkeys(keys + others))):
            return None, []
        if any(key in shape.keys for key in foreign):
            raise Unreadable("unit_mismatch", f"the reply's unit is not {unit}")
        bare = [key for key in sources if not units.in_name(key)[1]]
        found = []
        for key in sources:
            named = units.in_name(key)[1]
            # Beside `weight_kg` and `weight`, `weight_unit` speaks of the latter.
            stated = [] if named and bare else list(labels.values())
            if named or (key in keys and not stated):
                stated.append(units.Named(named or unit))
            found += units.readings(record[key], unit, stated)
        amount = _fit(field.shape, units.agree(found))
        given = {key: record[key] for key in sources} | labels
        before = record[keys[0]] if list(given) == keys else given
        return self._repaired("unit_mismatch", path, before, amount), [*sources, *labels]

    def _unwrap(self, shape: Shape, value: Any, path: Path) -> dict[str, Any]:
        if isinstance(value, dict) and (not value or _is_record(shape, value)):
            return value
        found = list(envelopes.search(value, lambda record: _is_record(shape, record)))
        found = [(record, trail) for record, trail in found if not trail or trail[0][0] not in shape.keys]
        if isinstance(value, dict) and not found:
            # With no required field, anything at all would pass as a record of defaults.
            needs_none = shape.fields and not any(field.required for field in shape.fields)
            if path or shape.keeps_extras or not needs_none or not shape.keys.isdisjoint(value):
                return value
            envelopes.check_success(value, shape.folded, outermost=True)
        if len(found) > 1:
            found = [(record, trail) for record, trail in found if not self._is_another(shape, record, path)]
        if len(found) != 1:
            raise Unreadable(
                "shape", "several records could be meant" if found else "the record is not there"
            )
        record, trail = found[0]
        inner = {fold(key): entry for key, entry in record.items()}
        context = {}
        for inward, envelope in trail:
            envelopes.check_success(envelope, (), outermost=True)
            if envelopes.is_aside(inward) or _contradicts(shape, envelope, inward, inner):
                raise Unreadable("shape", "the record that is there may not be the answer")
            self.outer += _context(envelope)
            for key, entry in envelope.items():
                ours = key != inward and fold(key) in shape.folded and fold(key) not in inner
                if ours and not envelopes.is_own_status(key, entry):
                    matched = any(_names(f, key) and (*path, f.name) in self.asked for f in shape.fields)
                    if not (matched or units.may_label(key)):  # an envelope has an id and a date of its own
                        raise Unreadable(
                            "shape", "a field stands outside the record, and may not belong to it"
                        )
                    context[key] = entry
        where = ".".join(key for key, _ in trail) or "a list"
        self._repaired("shape", path, f"inside {shorten(where)}", "unwrapped")
        return {**context, **record}

    def _is_another(self, shape: Shape, record: dict[str, Any], path: Path) -> bool:
        """Whether this record of a batch plainly answers another question."""
        for field in shape.fields:
            if (here := (*path, field.name)) in self.asked:
                for key in record:
                    trial = ReplyReader(self.asked)
                    if _names(field, key) and record[key] is not None:
                        reading = trial.read(field.shape, record[key], here)
                        if not trial.problems and str(reading) != str(self.asked[here]):
                            return True
        return False


def _is_plainly_right(shape: Shape, value: Any) -> bool:
    """The short way through a long list: the declared keys, each with a value that no rule touches."""
    if type(value) is not dict or value.keys() != shape.plain.keys() or not value:
        return False
    return all(test(value[key]) for key, test in shape.plain.items())


def _names(field: Field, key: str) -> bool:
    return any(fold(key) == fold(own) for own in (*field.keys, *field.roots, field.name))


def _respelled(field: Field, strangers: dict[str, Any]) -> list[str]:
    return [key for key in strangers if any(fold(key) == fold(own) for own in field.keys)]


def _is_record(shape: Shape, record: dict[str, Any]) -> bool:
    """Whether it holds most of the required fields or, with none required, any field."""
    names = {fold(key) for key in record}
    required = [field for field in shape.fields if field.required]
    present = sum(
        any(fold(key) in names for key in (*field.keys, *field.roots))
        or (bool(field.unit) and any(units.in_name(key)[0] == field.stem for key in record))
        for field in required
    )
    if required and present * 2 <= len(required):
        return False
    # An envelope's own "status": "ok" is no sign of the record.
    return present > 1 or any(
        (fold(key) in shape.folded or units.in_name(key)[0] in shape.stems)
        and not envelopes.is_own_status(key, entry)
        for key, entry in record.items()
    )


def _contradicts(shape: Shape, envelope: dict[str, Any], inward: str, inner: dict[str, Any]) -> bool:
    """Whether a field of the schema has one value on the envelope and another inside."""
    return any(
        key != inward
        and fold(key) in shape.folded
        and not envelopes.is_own_status(key, entry)
        and inner.get(fold(key), entry) != entry
        for key, entry in envelope.items()
    )


def _renamings(field: Field, strangers: dict[str, Any]) -> list[str]:
    def may_hold(key: str, value: Any) -> bool:
        if value is None:
            return False
        if isinstance(value, dict) and any(_names(field, inner) for inner in value):
            return True
        if field.shape.kind in ("str", *NUMBERS) and isinstance(value, str) and dates.ISO_DATE.match(value):
            return _names(field, key)  # `signed_at` is not `signed_by`
        return any(words.resembles(own, key) for own in (*field.keys, field.name))

    return [key for key, value in strangers.items() if may_hold(key, value)]


def _spells(shape: Shape, value: Any, asked: str) -> bool:
    if words.spells(value, asked, loosely=False):
        return True
    return words.spells(value, asked, loosely=True) and not shape.accepts(encode(value))


def _is_number(shape: Shape, value: Any) -> bool:
    """Whether strict validation takes this type for the field."""
    if isinstance(value, str):
        return shape.kind == "decimal" and len(value) <= 100 and bool(numbers.PLAIN.fullmatch(value))
    return type(value) is int or (shape.kind != "int" and type(value) in (float, Decimal))


def _fit(shape: Shape, number: Decimal) -> Any:
    if shape.kind == "decimal":
        return str(number)  # as a JSON number it would pass through a float
    if shape.kind == "float":
        return float(number)
    if number != number.to_integral_value():
        raise Unreadable("type_mismatch", "expected a whole number")
    if abs(number) > 2**53 and int(number.as_tuple().exponent) > 0:
        raise Unreadable("number_format", "its last digits were lost in a float")
    return int(number)


def _untouched(shape: Shape, value: Any) -> Any:
    """For Pydantic or the schema's own code to read, once it is known to hide no NaN."""
    if type(value) in (float, Decimal) and not math.isfinite(value):
        raise Unreadable("not_finite", "expected a finite number")
    if isinstance(value, bool) and shape.kind in NUMBERS:
        raise Unreadable("type_mismatch", "expected a number")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _untouched(Shape(), item)
    return value


def _plain(value: Any) -> Any:
    return msgspec.json.decode(encode(value))
