"""The graphs that this process can run, by name. Only the user names a file; stored data never does."""

import inspect
import json
import os
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec

from onceward.errors import NotFound, OncewardError, Refused
from onceward.graphs import loader
from onceward.settings import Section

if TYPE_CHECKING:
    from langgraph.pregel import Pregel

    Graph = Pregel[Any, Any, Any, Any]

CONFIG = "langgraph.json"


class GraphSettings(Section):
    graphs: Path | None = None
    """The langgraph.json to read, instead of the one in the working directory."""


class _Described(msgspec.Struct):
    path: str


class _Config(msgspec.Struct):
    graphs: dict[str, str | _Described]
    dependencies: list[str] = []
    env: str | dict[str, str | int | float] | None = None


class _Source(NamedTuple):
    place: Path | str  # a file, or a dotted module name
    variable: str

    @classmethod
    def parse(cls, spec: str, folder: Path) -> Self:
        place, _, variable = (part.strip() for part in spec.replace("\\", "/").rpartition(":"))
        if place.endswith(".py") and variable.isidentifier():
            return cls((folder / os.path.expanduser(place)).resolve(), variable)
        if all(part.isidentifier() for part in (*place.split("."), variable)):
            return cls(place, variable)
        raise Refused(f"{spec!r} is not of the form path.py:variable or package.module:variable")

    def file(self) -> Path:
        file = loader.locate(self.place) if isinstance(self.place, str) else self.place
        if not file.is_file():
            raise NotFound(f"no such file: {file}")
        return file

    def label(self) -> str:
        """The name of a graph that langgraph.json does not name. It is the same from any directory."""
        file = self.file()
        return f"{file.parent.name}/{file.name}:{self.variable}"


class Graphs(Mapping[str, "Graph"]):
    """Imports each graph when it is first looked up. Safe for threads."""

    def __init__(self, graphs: Mapping[str, Any] | None = None) -> None:
        self._built = {name: _compiled(graph, f"graph {name!r}") for name, graph in (graphs or {}).items()}
        self.config: dict[str, Any] = {}
        """All of langgraph.json."""
        self.folder = Path.cwd()
        """What the paths in langgraph.json are relative to."""
        self.context: Any = None
        """This process's live objects, laid under each run's context."""
        self._sources: dict[str, _Source] = {}
        self._labels: dict[str, str] = {}
        self._by_source: dict[tuple[Path, str], Graph] = {}

    @classmethod
    def from_file(cls, path: Path | None = None) -> Self:
        """Read langgraph.json. Its `env` takes effect now, for variables that are not set already."""
        graphs = cls()
        path = path or GraphSettings.load().graphs
        if path is None and not Path(CONFIG).exists():
            return graphs
        path = Path(path or CONFIG).resolve()
        config, sources = _read(path)
        graphs.config, graphs.folder = json.loads(path.read_bytes()), path.parent
        for folder in (*config.dependencies, "."):
            if (path.parent / folder).is_dir():  # the rest are names of packages to install
                root = (path.parent / folder).resolve()
                loader.add_to_path(root)
                if (root / "src").is_dir() and (root / "pyproject.toml").is_file():
                    loader.add_to_path(root / "src")
        for name, value in _environment(config, path.parent).items():
            if value is not None:
                os.environ.setdefault(name, str(value))
        graphs._register(sources)
        return graphs

    def add(self, spec: str) -> str:
        """Register `path.py:variable` or `name=path.py:variable`, and return the name that its runs carry."""
        name, _, rest = spec.partition("=")
        if not rest or ("/" in name and ":" not in name):  # no name, or a path with "=" in it
            name, rest = "", spec
        source = _Source.parse(rest, Path.cwd())
        if isinstance(source.place, str):
            loader.add_to_path(Path.cwd())
        with loader.lock:
            name = name or self._labels.get(source.label(), source.label())
            known = self._sources.get(name)
            if name in self and (
                not known or (known.file(), known.variable) != (source.file(), source.variable)
            ):
                raise Refused(f"another graph is named {name!r}: give this one a name, as NAME={rest}")
            self._register({name: source})
        return name

    def _register(self, sources: dict[str, _Source]) -> None:
        self._sources = self._sources | sources
        files = _files(sources)
        for name, file in files.items():
            self._labels.setdefault(sources[name].label(), name)
            loader.claim(file, [*files.values(), *_project_files(file)])

    def __getitem__(self, name: str) -> "Graph":
        if name not in self._built:
            with loader.lock:
                self._built[name] = self._load(name)
        return self._built[name]

    def _load(self, name: str) -> "Graph":
        source = self._sources.get(name) or self._sources.get(self._labels.get(name, ""))
        if source is None:
            raise self.missing(name)
        try:
            key = (source.file(), source.variable)
            if key not in self._by_source:
                loader.claim(key[0], [])
                self._by_source[key] = _build(*key)
        except (Exception, SystemExit) as error:
            raise OncewardError(f"cannot load graph {name!r}: {_explain(error)}") from error
        return self._by_source[key]

    def missing(self, name: str) -> NotFound:
        known = f"known: {', '.join(self)}" if self else "none is known here"
        return NotFound(f"no graph {name!r} ({known}): list it in {CONFIG}, or name it as path.py:variable")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        """Also true for the name that a listed graph's runs got when it was named by its path."""
        return name in self._built or name in self._sources or name in self._labels

    def __iter__(self) -> Iterator[str]:
        return iter(
            [*self._sources, *(n for n in list(self._built) if n not in self._sources | self._labels)]
        )

    def __len__(self) -> int:
        return len(list(iter(self)))


def _read(path: Path) -> tuple[_Config, dict[str, _Source]]:
    try:
        config = msgspec.convert(json.loads(path.read_bytes()), _Config)
        specs = {name: spec if isinstance(spec, str) else spec.path for name, spec in config.graphs.items()}
        return config, {name: _Source.parse(spec, path.parent) for name, spec in specs.items()}
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Refused(f"bad {path}: {error}") from None


def _environment(config: _Config, folder: Path) -> Mapping[str, object]:
    if not isinstance(config.env, str):
        return config.env or {}
    from dotenv import dotenv_values

    try:
        return dotenv_values(folder / config.env, encoding="utf-8-sig")  # often absent where it is deployed
    except UnicodeError:
        raise Refused(f"{folder / config.env} is not UTF-8: save it as UTF-8") from None


def _files(sources: dict[str, _Source]) -> dict[str, Path]:
    files = {}
    for name, source in sources.items():
        with suppress(NotFound):  # said when that graph is needed; the others still run
            files[name] = source.file()
    return files


def _project_files(file: Path) -> list[Path]:
    """The graph files of the nearest langgraph.json above this one, wherever the command was typed."""
    for folder in file.parents:
        with suppress(OncewardError):
            return list(_files(_read(folder / CONFIG)[1]).values())
    return []


def _build(file: Path, variable: str) -> "Graph":
    module = loader.load(file)
    if not hasattr(module, variable):
        raise NotFound(f"{file} has no variable {variable!r}")
    value = getattr(module, variable)
    if callable(value) and not inspect.isclass(value):
        try:
            inspect.signature(value).bind()
        except TypeError:
            raise Refused(f"{variable}() in {file} needs arguments; a factory must take none") from None
        value = value()
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
    return _compiled(value, f"{variable} in {file}")


def _compiled(value: Any, what: str) -> "Graph":
    from langgraph.graph import StateGraph
    from langgraph.pregel import Pregel

    graph = value.compile() if isinstance(value, StateGraph) else value
    if not isinstance(graph, Pregel):
        raise Refused(f"{what} is a {type(value).__name__}, not a LangGraph graph")
    return graph


def _explain(error: BaseException) -> str:
    """One line, with the last place in the user's own code."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    paths = sysconfig.get_paths()
    libraries = ("<", str(Path(__file__).parents[1]), paths["stdlib"], paths["purelib"], paths["platlib"])
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    kind = "" if isinstance(error, OncewardError) else f"{type(error).__name__}: "
    return place + kind + " ".join(str(error).split())
