"""Imports a user's graph file, once, under a name that follows from where the file lies.

Stored state refers to classes by module name, so that name must not depend on the working directory,
on how the file was named, or on which graph was needed first.
"""

import importlib
import importlib.util
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from onceward.errors import NotFound, OncewardError, Refused

lock = threading.RLock()
"""Held while user code is imported or a graph is built."""

_names: dict[Path, str] = {}
_installed = [Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]


def add_to_path(folder: Path) -> None:
    """Ahead of installed packages but behind the standard library, which an `email.py` must not hide."""
    if str(folder) not in sys.path:
        places = (at for at, entry in enumerate(sys.path) if Path(entry).resolve() in _installed)
        sys.path.insert(next(places, len(sys.path)), str(folder))
    importlib.invalidate_caches()


def locate(module: str) -> Path:
    """The file of a dotted module name, found without running any code."""
    top, *rest = module.split(".")
    spec = (
        getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    )
    file = spec.origin if spec else None
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    for part in rest:
        choices = (folder / name for folder in folders for name in (f"{part}/__init__.py", f"{part}.py"))
        file = next((str(choice) for choice in choices if choice.is_file()), None)
        folders = [folder / part for folder in folders]
    if not file:
        raise NotFound(f"no module named {module!r}")
    return Path(file).resolve()


def _root(file: Path) -> Path:
    """The folder that holds the file's outermost package, or the file itself."""
    for folder in file.parents:
        if folder in _installed:
            return folder
    return next((f for f in file.parents if not (f / "__init__.py").is_file()), file.parents[-1])


def dotted(file: Path) -> str:
    """The file's name within its outermost package, however a program happened to import it."""
    return ".".join(file.relative_to(_root(file)).with_suffix("").parts).removesuffix(".__init__")


def claim(file: Path, others: Sequence[Path]) -> None:
    """Fix the file's module name. `others` are the project's graph files, which may share its file name."""
    with lock:
        if file in _names:
            return
        if file.parent != _root(file):
            name = dotted(file)
        else:
            rivals = [o for o in others if o != file and o.name == file.name and o.parent == _root(o)]
            depth = 1
            while any(rival.parts[-depth:] == file.parts[-depth:] for rival in rivals):
                depth += 1
            name = "__".join(file.with_suffix("").parts[-depth:]).replace(".", "_")
            name += "_" if name in sys.stdlib_module_names else ""
        if not _names:
            sys.meta_path.insert(0, _SameFile())
        _names[file] = name


def load(file: Path) -> ModuleType:
    """The module of a claimed file."""
    with lock:
        name, root = _names[file], _root(file)
        if _file_of(sys.modules.get(name)) == file:
            return sys.modules[name]
        for module in list(sys.modules.values()):
            if _file_of(module, file.name) == file:  # the program imported it by itself
                return module
        add_to_path(root)
        top = name.partition(".")[0]
        start = file if file.parent == root else root / top / "__init__.py"
        if top in sys.modules and root not in _installed and _file_of(sys.modules[top]) != start:
            raise Refused(f"its module name {top!r} is taken by {_file_of(sys.modules[top])}: rename one")
        if top not in sys.modules and root not in _installed:
            _execute(top, start)
        return importlib.import_module(name)


def _execute(name: str, file: Path) -> None:
    # A lone file is its own package, so that `from .state import ...` works with no __init__.py.
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=[str(file.parent)])
    if not spec or not spec.loader:
        raise Refused("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        _refuse_mixed_siblings(module, file.parent)
    except BaseException:
        del sys.modules[name]
        raise


def _refuse_mixed_siblings(module: ModuleType, folder: Path) -> None:
    """Python keeps one module per name, so `import tools` could hand this graph another graph's tools."""
    if (folder / "__init__.py").is_file():
        return
    for sibling in folder.glob("*.py"):
        loaded = _file_of(sys.modules.get(sibling.stem))
        if not loaded or loaded.parent == folder or not any(loaded.parent == f.parent for f in _names):
            continue
        if sibling.stem in _imported_by(module):
            raise Refused(
                f"`import {sibling.stem}` gave it {loaded}, which another graph loaded: "
                f"write `from . import {sibling.stem}`"
            )


def _imported_by(module: ModuleType) -> set[str]:
    import ast

    names = set()
    for node in ast.walk(ast.parse(Path(str(module.__file__)).read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return names


def _file_of(module: object, ending: str = "") -> Path | None:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return Path(file).resolve() if isinstance(file, str) and file.endswith(ending) else None


class _SameFile(MetaPathFinder, Loader):
    """Answers an import of a graph file by any other name with the one module."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        stem = fullname.rpartition(".")[2]
        if not any(file.stem == stem for file in list(_names)):
            return None
        found = PathFinder.find_spec(fullname, path)
        file = Path(found.origin).resolve() if found and found.origin else None
        if file not in _names or (_names[file] == fullname and path is not None):
            return None
        return ModuleSpec(fullname, self, origin=str(file))

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        del sys.modules[module.__name__]
        sys.modules[module.__name__] = load(Path(str(module.__spec__.origin)))


def explain(error: BaseException) -> str:
    """One line, with the last line in the user's own code."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    paths = sysconfig.get_paths()
    libraries = ("<", str(Path(__file__).parents[1]), paths["stdlib"], paths["purelib"], paths["platlib"])
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    where = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    kind = "" if isinstance(error, OncewardError) else f"{type(error).__name__}: "
    return where + kind + " ".join(str(error).split())
