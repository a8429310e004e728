"""A repair never changes what a value means: however the truth is spelled, it comes back or nothing does."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward.heal.rules import placeholders
from tests.heal.carriers import Tracking, good
from tests.heal.test_rules import KG, N, check, one, tracked

DAYS = st.dates(date(1950, 1, 1), date(2099, 12, 30)).filter(lambda day: not placeholders.is_date(str(day)))
WHOLE = ["%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%b %d, %Y", "%a, %d %b %Y", "%Y年%m月%d日"]
DOUBTFUL = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m-%d-%Y", "%Y%m%d", "%d%m%Y", "%m%d%Y", "%a %d/%m/%Y"]
DOUBTFUL += ["%d/%m/%y", "%y-%m-%d", "%y%m%d", "%d %b %y", "%d %B", "%B %Y", "%Y-%j", "%G-W%V"]
ZONES = st.integers(-12, 14).map(lambda hours: timezone(timedelta(hours=hours)))
GRAMS = {"g": 1, "kg": 1000, "KG": 1000, "lb": 453.59237, "Pounds": 453.59237, "oz": 28.349523125}
MARKS = st.sampled_from([(",", "."), (".", ","), (" ", ","), ("'", "."), ("", "."), ("", ",")])
AMOUNTS = st.builds(lambda n, places: Decimal(n).scaleb(-places), st.integers(0, 10**8), st.integers(0, 4))
AMOUNTS = AMOUNTS.filter(lambda amount: not placeholders.is_number(amount, (), measured=True))


def spelled(amount, marks):
    return f"{amount:,f}".translate({ord(","): marks[0], ord("."): marks[1]})


@settings(max_examples=600)
@given(DAYS, st.sampled_from(WHOLE + DOUBTFUL), st.sampled_from(["", " 14:05", " 11:59 PM"]))
def test_dates(day, form, clock):
    verdict = one(date, day.strftime(form) + clock)
    if form in WHOLE or not verdict.problems:
        assert verdict.value.it == day


@given(DAYS, st.times(), ZONES)
def test_an_instant_keeps_its_moment_and_never_picks_a_day(day, clock, zone):
    moment = datetime.combine(day, time(clock.hour, clock.minute, clock.second), zone)
    for text in (int(moment.timestamp()), moment.strftime("%d %b %Y %H:%M:%S %z"), moment.isoformat()):
        as_day, as_moment = one(date, text), one(datetime, text)
        assert as_moment.problems or as_moment.value.it == moment
        assert as_day.problems or as_day.value.it == day


@settings(max_examples=300)
@given(AMOUNTS, MARKS)
def test_numbers(amount, marks):
    verdict = one(float, spelled(amount, marks))
    if amount.as_tuple().exponent in (-1, -2, -4) or not verdict.problems:
        assert verdict.value.it == float(amount)


@given(AMOUNTS, MARKS, st.sampled_from(list(GRAMS)))
def test_quantities(amount, marks, unit):
    for value in (f"{spelled(amount, marks)} {unit}", {"value": amount, "unit": unit}):
        verdict = one(KG, value)
        if [problem.kind for problem in verdict.problems] == ["placeholder"]:
            continue  # it may come to 65535 kg
        if isinstance(value, dict) or not verdict.problems:
            assert verdict.value.it == pytest.approx(float(amount) * GRAMS[unit] / 1000)


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=12),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from([*good(N), "data", "unit", "value", "weight", "error"]), inner, max_size=4
        )
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.sampled_from(list(good(N))), JSON)
def test_any_json_in_one_field_leaves_the_others_alone(field, junk):
    verdict = tracked({**good(N), field: junk})
    if not verdict.problems:
        assert verdict.value.model_dump(exclude={field}) == Tracking(**good(N)).model_dump(exclude={field})
    assert tracked(junk).problems


@settings(max_examples=200)
@given(st.sampled_from(list(good(N))), JSON | st.sampled_from(["25/06/2026", "2 lb", "IN_TRANSIT", f" {N}"]))
def test_the_short_way_through_a_list_agrees_with_the_long(field, junk):
    record = {**good(N), field: junk}
    alone, listed = check(Tracking, record), check(list[Tracking], [record])
    assert listed.value == (alone.value and [alone.value])
    assert len(listed.repairs) == len(alone.repairs)
