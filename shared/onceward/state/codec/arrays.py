"""NumPy's arrays, scalars and dtypes. Importing this imports NumPy."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onceward.state.codec.forms import NUMPY, Form, Refusal

# An x86 long double has ten bytes of number. The rest is whatever was in memory.
_LONG_DOUBLE_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 and sys.byteorder == "little" else None


def form_of(cls: type) -> Form | None:
    if cls is np.ndarray or cls is np.recarray:
        # The last part is the order in memory, which equal arrays may differ in.
        return Form(NUMPY, _split_array, lambda array: _split_array(array)[:-1])
    if cls is np.ma.MaskedArray:
        return Form(NUMPY, lambda v: ("masked", v.data, np.ma.getmask(v), v.fill_value, v.hardmask))
    if cls is np.str_:  # in an array it would lose its trailing NULs
        return Form(NUMPY, lambda value: ("str", str.__str__(value)))
    if cls is np.bytes_:
        return Form(NUMPY, lambda value: ("bytes", bytes(memoryview(value))))
    if issubclass(cls, np.generic):
        return Form(NUMPY, _split_scalar)
    if issubclass(cls, np.dtype):
        return Form(NUMPY, _split_dtype)
    return None


def _spelling(dtype: Any) -> Any:
    """Text for the usual dtypes, and for the others the dtype itself, to be taken apart in turn."""
    if dtype.names is not None or dtype.subdtype or dtype.metadata or dtype.kind == "T":
        return dtype
    if dtype.isbuiltin == 2 or np.dtype(dtype.str) != dtype:
        raise Refusal(f"it holds the NumPy dtype {dtype.name}, which is defined by another library")
    # C's long long has the size of a long, but is another scalar type.
    return dtype.str[0] + dtype.char if dtype.char in "qQ" else dtype.str


def _split_dtype(dtype: Any) -> Sequence[Any]:
    if dtype.kind == "T":
        missing = {"na_object": dtype.na_object} if hasattr(dtype, "na_object") else {}
        return "strings", {"coerce": dtype.coerce, **missing}
    metadata = dict(dtype.metadata or {})
    if dtype.subdtype:
        return "dtype", (_spelling(dtype.base), dtype.shape), metadata
    if dtype.names is None:
        return "dtype", _spelling(np.dtype(dtype.str) if metadata else dtype), metadata
    fields = [dtype.fields[name] for name in dtype.names]
    layout = {
        "names": list(dtype.names),
        "formats": [_spelling(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }
    return "dtype", layout, metadata, dtype.type is np.record


def _build_dtype(spelling: Any, metadata: dict[str, Any], record: bool = False) -> Any:
    dtype = np.dtype(spelling, metadata=metadata) if metadata else np.dtype(spelling)
    return np.dtype((np.record, dtype)) if record else dtype


def _content(array: Any) -> Any:
    """The items in C order. Padding is left out: it may differ between equal arrays, or hold anything."""
    dtype = array.dtype
    if dtype.names is not None:
        return [_content(array[name]) for name in dtype.names]
    if dtype.kind in "OT":
        return array.ravel().tolist()
    if dtype.char in "gG" and _LONG_DOUBLE_BYTES:
        size = np.dtype(np.longdouble).itemsize
        raw = np.frombuffer(bytearray(array.tobytes()), np.uint8).reshape(-1, size)
        (raw if dtype.isnative else raw[:, ::-1])[:, _LONG_DOUBLE_BYTES:] = 0
        return raw.tobytes()
    return array.tobytes()


def _fill(array: Any, content: Any) -> None:
    dtype = array.dtype
    if dtype.names is not None:
        for name, part in zip(dtype.names, content, strict=True):
            _fill(array[name], part)
    elif dtype.kind in "OT":
        # Given the list itself, NumPy would take items that are lists for another dimension.
        array[...] = np.fromiter(content, object, len(content)).reshape(array.shape)
    elif array.nbytes:
        array[...] = np.frombuffer(content, dtype).reshape(array.shape)


def _split_array(array: Any) -> Sequence[Any]:
    plain = np.asarray(array)
    kind = "array" if plain is array else "records"
    return kind, _spelling(plain.dtype), list(plain.shape), _content(plain), bool(np.isfortran(plain))


def _build_array(dtype: Any, shape: list[int], content: Any, fortran: bool) -> Any:
    array = np.zeros(shape, dtype, order="F" if fortran else "C")
    _fill(array, content)
    return array


def _split_scalar(value: Any) -> Sequence[Any]:
    array = np.asarray(value)
    return "scalar", _spelling(array.dtype), _content(array)


def _build_masked(data: Any, mask: Any, fill: Any, hard: bool) -> Any:
    mask = mask if isinstance(mask, np.ndarray) else np.ma.nomask
    return np.ma.MaskedArray(data, mask, fill_value=fill, hard_mask=hard)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "array": _build_array,
    "records": lambda *parts: _build_array(*parts).view(np.recarray),
    "masked": _build_masked,
    "scalar": lambda dtype, content: _build_array(dtype, [], content, False)[()],
    "str": np.str_,
    "bytes": np.bytes_,
    "dtype": _build_dtype,
    "strings": lambda options: np.dtypes.StringDType(**options),
}


def build(kind: str, *parts: Any) -> Any:
    return _BUILDERS[kind](*parts)


def readable(value: Any) -> Any:
    """The value in Python's own types, for display."""
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, np.ma.MaskedArray):
        return value.tolist()
    array = np.asarray(value)
    if array.dtype.names is not None:
        if array.ndim:
            return list(array)
        return {name: array[name] for name in array.dtype.names}
    if array.dtype.kind in "mM":
        return array.astype(str).tolist()
    if array.dtype.kind == "f" and array.dtype.itemsize != 8:
        return array.astype(str).astype(float).tolist()  # a float32 0.1 would show as 0.10000000149
    return array.astype(complex).tolist() if array.dtype.kind == "c" else array.tolist()
