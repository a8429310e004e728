"""A digest of code and of the constants that it reads, to tell that a deploy may have changed its results.

It is the same in every process that runs the same code. If it differs needlessly, the cost is only that
something is computed again. It does not see what the code fetches as it runs, such as a file.
"""

import dataclasses
import dis
import hashlib
from collections import deque
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.embeddings import Embeddings
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable
from langgraph.pregel import Pregel
from pydantic import BaseModel

from onceward.state.codec.reach import is_library

_PLAIN = (str, bytes, int, float, bool, type(None))
_PLAIN_MODULES = {"decimal", "fractions", "re"}
_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}
_MODEL_FIELDS = ("model", "model_name", "model_id", "deployment", "dimensions", "size")
_MAX_OBJECTS, _MAX_DEPTH = 20_000, 12


def code_version(root: Any, *, whole_files: bool) -> str:
    """With `whole_files`, any edit to a file that holds some of the code counts as a change."""
    walk = _Walk(whole_files)
    walk.variables.append(("", root, None))
    walk.queue.append(root)
    while walk.queue and len(walk.seen) < _MAX_OBJECTS:
        walk.visit(walk.queue.popleft())
    for name, value, variable in walk.variables:
        if variable not in walk.changing:
            walk.facts.add(f"{name}={_shown(value, walk.changing)}")
    return _digest("\n".join(sorted(walk.facts)).encode(errors="surrogatepass"))


class _Walk:
    def __init__(self, whole_files: bool) -> None:
        self.whole_files = whole_files
        self.queue: deque[Any] = deque()
        self.seen: dict[int, Any] = {}
        self.facts: set[str] = set()
        self.variables: list[tuple[str, Any, object]] = []
        self.changing: set[object] = set()
        """Variables that the code assigns, and the ids of containers that it fills: state, not constants."""
        self.packages: set[str] = set()
        """The installed packages whose code is followed, since the program itself may be one."""

    def visit(self, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self.seen or id(value) in self.changing:
            return
        self.seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, dict | list | tuple):
            self.queue += list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, type):
            if not is_library(value.__module__):
                members = [getattr(member, "__func__", member) for member in vars(value).values()]
                self.queue += [m for m in members if isinstance(m, FunctionType) and self._followed(m)]
                self.queue += value.__bases__
        elif not isinstance(value, ModuleType):
            for name, part in _parts(value):
                self._read(f"{type(value).__name__}.{name}", part)

    def _read(self, name: str, value: Any, variable: object = None) -> None:
        self.variables.append((name, value, variable))
        self.queue.append(value)

    def _followed(self, function: FunctionType) -> bool:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if is_library(package):
            return False
        if not self.packages:  # the first function met that is not the framework's is the program's
            self.packages.add(package)
        return package in self.packages or "-packages" not in function.__code__.co_filename

    def _function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        digest, names, assigned, filled = _analysed(code)
        self.facts.add(digest)
        found: list[tuple[str, Any, object]] = [("", (function.__defaults__, function.__kwdefaults__), None)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                found.append((name, cell.cell_contents, (id(cell), name)))
            except ValueError:  # it has not been assigned yet
                continue
        if self._followed(function):
            if self.whole_files:
                self.facts.add(_file_digest(code.co_filename))
            scopes = [scope] + [
                vars(module)
                for name in names
                if isinstance(module := scope.get(name), ModuleType)
                and not is_library(module.__name__)
                and "-packages" not in str(vars(module).get("__file__"))
            ]
            found += [
                (name, each[name], (id(each), name)) for each in scopes for name in names if name in each
            ]
        for name, value, variable in found:
            if name in assigned:
                self.changing.add(variable)
            elif name in filled and isinstance(value, dict | list | set):
                self.changing.add(id(value))
            elif not name.startswith("__"):
                self._read(f"{digest}.{name}", value, variable)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What of an object decides its results. Of most objects that is only their class."""
    yield "class", type(value)
    if isinstance(value, MethodType):
        yield from [("function", value.__func__), ("receiver", value.__self__)]
    elif isinstance(value, partial):
        yield "call", (value.func, value.args, value.keywords)
    elif isinstance(value, Pregel):
        for name, node in value.nodes.items():
            yield name, (node.bound, node.writers)
    else:
        try:
            fields = dict(object.__getattribute__(value, "__dict__"))
        except AttributeError:
            return
        if isinstance(value, BaseMessage):
            del fields["id"]  # it is random
        yield "wrapped", fields.get("__wrapped__")
        if isinstance(value, Embeddings):
            yield from ((name, fields[name]) for name in _MODEL_FIELDS if name in fields)
            yield from (
                (name, part) for name, part in fields.items() if isinstance(part, Embeddings | FunctionType)
            )
        elif isinstance(value, Runnable):
            # Its whole numbers are left out, since they are as often counters as settings.
            yield from (
                (name, part) for name, part in fields.items() if name[0] != "_" and type(part) is not int
            )
        elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            yield from ((name, part) for name, part in fields.items() if isinstance(part, str | Runnable))


def _shown(value: Any, changing: set[object], depth: int = 0) -> str:
    if type(value) in _PLAIN or type(value).__module__ in _PLAIN_MODULES:
        return repr(value)
    if isinstance(value, CodeType):
        return _analysed(value)[0]
    is_container = isinstance(value, dict | list | tuple | set | frozenset)
    if is_container and depth < _MAX_DEPTH and id(value) not in changing:
        members = list(value.items() if isinstance(value, dict) else value)
        shown = [_shown(member, changing, depth + 1) for member in members]
        return f"[{','.join(shown if isinstance(value, list | tuple) else sorted(shown))}]"
    return value.__qualname__ if isinstance(value, type) else type(value).__qualname__


@lru_cache(4096)
def _analysed(code: CodeType) -> tuple[str, list[str], set[str], set[str]]:
    """The code's digest, the names that it uses, those that it assigns, and those whose values it changes."""
    names, assigned, filled = set(code.co_names), set(), set()
    starts: dict[object, str] = {}
    for step in dis.get_instructions(code):
        # In `calls["a"].append(1)`, each operation starts at the same column as the name.
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            starts[start] = step.argval
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            assigned.add(step.argval)
        elif start in starts and (
            step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
            or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _MUTATORS)
        ):
            filled.add(starts[start])
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for mine, its in zip((names, assigned, filled), _analysed(inner)[1:], strict=True):
                mine.update(its)
    digest = _digest(code.co_code + _shown((code.co_consts, code.co_names), set()).encode())
    return digest, sorted(names), assigned, filled


@cache
def _file_digest(name: str) -> str:
    try:
        return _digest(Path(name).read_bytes())
    except OSError:
        return ""


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()
