"""The frames, series, indexes, arrays, dtypes and scalars of pandas. Importing this imports pandas.

Each is taken apart through its public attributes, down to NumPy arrays.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from onceward.state.codec.forms import PANDAS, Form, Refusal, title

pd: Any = import_module("pandas")  # it ships no types

_Split = Callable[[Any], Sequence[Any]]
_FORMS: dict[type, Form] = {}
_BUILDERS: dict[str, Callable[..., Any]] = {}


def form_of(cls: type) -> Form | None:
    if issubclass(cls, pd.offsets.BaseOffset):
        return Form(PANDAS, lambda offset: ("offset", _frequency(offset)))
    return _FORMS.get(cls)


def build(kind: str, *parts: Any) -> Any:
    return _BUILDERS[kind](*parts)


def _add(
    kind: str,
    classes: Sequence[type],
    split: _Split,
    build: Callable[..., Any],
    identity: _Split | None = None,
) -> None:
    """`kind` is stored, so it must never change."""
    _BUILDERS[kind] = build
    for cls in classes:
        _FORMS[cls] = Form(PANDAS, lambda v: (kind, *split(v)), lambda v: (kind, *(identity or split)(v)))


def _values(column: Any) -> Any:
    """The array behind a series or an index."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _frequency(offset: Any) -> str | None:
    if offset is None:
        return None
    try:
        if pd.tseries.frequencies.to_offset(offset.freqstr) == offset:
            return str(offset.freqstr)
    except ValueError:
        pass
    raise Refusal(f"it holds a {title(type(offset))} that no frequency string describes")


_BUILDERS["offset"] = pd.tseries.frequencies.to_offset


# Frames and series. The dtype is always given, or pandas would infer another for a column of objects.


def _extras(table: Any) -> tuple[dict[Any, Any], bool]:
    return dict(table.attrs), table.flags.allows_duplicate_labels


def _with_extras(table: Any, attrs: dict[Any, Any], duplicates: bool) -> Any:
    table.attrs = attrs
    table.flags.allows_duplicate_labels = duplicates
    return table


def _column(values: Any) -> Any:
    return pd.Series(values, dtype=values.dtype, copy=False)


def _split_frame(frame: Any) -> Sequence[Any]:
    return frame.columns, frame.index, [_values(column) for _, column in frame.items()], *_extras(frame)


def _build_frame(columns: Any, index: Any, arrays: list[Any], *extras: Any) -> Any:
    frame = pd.DataFrame(dict(enumerate(map(_column, arrays))), index=pd.RangeIndex(len(index)))
    frame.columns, frame.index = columns, index
    return _with_extras(frame, *extras)


def _build_series(name: Any, index: Any, values: Any, *extras: Any) -> Any:
    series = _column(values)
    series.name, series.index = name, index
    return _with_extras(series, *extras)


_add("frame", [pd.DataFrame], _split_frame, _build_frame)
_add("series", [pd.Series], lambda v: (v.name, v.index, _values(v), *_extras(v)), _build_series)


# Indexes


def _build_index(values: Any, name: Any, frequency: str | None = None) -> Any:
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency else index


_add(
    "index",
    [pd.Index, pd.CategoricalIndex, pd.IntervalIndex, pd.PeriodIndex],
    lambda v: (_values(v), v.name),
    _build_index,
)
_add(
    "time index",
    [pd.DatetimeIndex, pd.TimedeltaIndex],
    lambda v: (_values(v), v.name, _frequency(v.freq)),
    _build_index,
    identity=lambda v: (_values(v), v.name),
)
_add(
    "range index",
    [pd.RangeIndex],
    lambda v: (v.start, v.stop, v.step, v.name),
    lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
)
_add(
    "multi index",
    [pd.MultiIndex],
    lambda v: (list(v.levels), list(v.codes), v.sortorder, list(v.names)),
    pd.MultiIndex,
    identity=lambda v: [v.get_level_values(level) for level in range(v.nlevels)],
)


# Arrays


def _split_masked(array: Any) -> Sequence[Any]:
    # What lies under a missing value is arbitrary, so it is not stored.
    numbers = array.dtype.numpy_dtype
    return array.to_numpy(numbers, na_value=numbers.type(0)), array.isna()


def _split_strings(array: Any) -> Sequence[Any]:
    return array.to_numpy(object, na_value=None).tolist(), array.dtype


def _build_times(utc: Any, zone: Any) -> Any:
    times = pd.array(utc)
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone)


_add("integers", [pd.arrays.IntegerArray], _split_masked, pd.arrays.IntegerArray)
_add("floats", [pd.arrays.FloatingArray], _split_masked, pd.arrays.FloatingArray)
_add("booleans", [pd.arrays.BooleanArray], _split_masked, pd.arrays.BooleanArray)
_add("strings", [pd.arrays.StringArray, pd.arrays.ArrowStringArray], _split_strings, pd.array)
_add(
    "categorical",
    [pd.Categorical],
    lambda v: (v.codes, v.dtype),
    lambda codes, dtype: pd.Categorical.from_codes(codes, dtype=dtype),
)
_add("times", [pd.arrays.DatetimeArray], lambda v: (v.asi8.view(f"M8[{v.unit}]"), v.tz), _build_times)
_add("durations", [pd.arrays.TimedeltaArray], lambda v: (v.to_numpy(),), pd.array)
_add("periods", [pd.arrays.PeriodArray], lambda v: (v.asi8, v.dtype), pd.arrays.PeriodArray)
_add(
    "intervals",
    [pd.arrays.IntervalArray],
    lambda v: (v.left, v.right, v.closed),
    pd.arrays.IntervalArray.from_arrays,
)
_add("plain", [pd.arrays.NumpyExtensionArray], lambda v: (np.asarray(v),), pd.arrays.NumpyExtensionArray)


# Dtypes


def _split_string_dtype(dtype: Any) -> Sequence[Any]:
    return dtype.na_value is pd.NA, dtype.storage


def _build_string_dtype(uses_na: bool, storage: str) -> Any:
    try:
        return pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, np.nan)
    except ImportError:
        raise Refusal("it holds strings that pandas kept in pyarrow, which is not installed here") from None


_add(
    "string dtype",
    [pd.StringDtype],
    _split_string_dtype,
    _build_string_dtype,
    # The storage depends on whether pyarrow is installed.
    identity=lambda dtype: _split_string_dtype(dtype)[:1],
)
_add("categorical dtype", [pd.CategoricalDtype], lambda v: (v.categories, v.ordered), pd.CategoricalDtype)
_add("time dtype", [pd.DatetimeTZDtype], lambda v: (v.unit, v.tz), pd.DatetimeTZDtype)
_add("interval dtype", [pd.IntervalDtype], lambda v: (v.subtype, v.closed), pd.IntervalDtype)
_add("period dtype", [pd.PeriodDtype], lambda v: (v.name,), pd.PeriodDtype)
_NULLABLE = {
    str(cls.name): cls
    for cls in (
        *(getattr(pd, f"{sign}Int{bits}Dtype") for sign in ("", "U") for bits in (8, 16, 32, 64)),
        *(pd.Float32Dtype, pd.Float64Dtype, pd.BooleanDtype),
    )
}
_add("nullable dtype", list(_NULLABLE.values()), lambda v: (v.name,), lambda name: _NULLABLE[name]())


# Scalars


def _build_timestamp(utc: Any, zone: Any, fold: int) -> Any:
    moment = pd.Timestamp(utc)
    moment = moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)
    return moment if moment.fold == fold else moment.replace(fold=fold)


_add("timestamp", [pd.Timestamp], lambda v: (v.asm8, v.tzinfo, v.fold), _build_timestamp)
_add("timedelta", [pd.Timedelta], lambda v: (v.asm8,), pd.Timedelta)
_add(
    "period",
    [pd.Period],
    lambda v: (v.ordinal, v.freqstr),
    lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
)
_add("interval", [pd.Interval], lambda v: (v.left, v.right, v.closed), pd.Interval)
_add("NA", [type(pd.NA)], lambda v: (), lambda: pd.NA)
_add("NaT", [type(pd.NaT)], lambda v: (), lambda: pd.NaT)


def readable(value: Any) -> Any:
    """For display: a frame as its rows and a series as its values, by label unless they are just numbered."""
    if isinstance(value, pd.DataFrame):
        labels = _labels(value.columns)
        columns = [list(column.array) for _, column in value.items()]
        rows = [dict(zip(labels, row, strict=True)) for row in zip(*columns, strict=True)]
        return _labelled(value.index, rows) if columns else []
    if isinstance(value, pd.Series):
        return _labelled(value.index, list(value.array))
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return list(value)
    if value is pd.NA or value is pd.NaT:
        return None
    return value.isoformat() if isinstance(value, pd.Timestamp) else str(value)


def _labels(index: Any) -> list[str]:
    """Distinct, since a repeated key would hide a row or a column."""
    counts: dict[str, int] = {}
    labels = []
    for item in index:
        label = ", ".join(map(str, item)) if isinstance(item, tuple) else str(item)
        counts[label] = counts.get(label, 0) + 1
        labels.append(label if counts[label] == 1 else f"{label} ({counts[label]})")
    return labels


def _labelled(index: Any, items: list[Any]) -> Any:
    if index.name is None and index.equals(pd.RangeIndex(len(index))):
        return items
    return dict(zip(_labels(index), items, strict=True))
