"""A contract for import-linter, whose own graph has one node for a whole external package."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def imported_names(source):
    """Each import's line and full dotted name, wherever it stands, with `import_module("...")` too."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from ((node.lineno, alias.name) for alias in names)
            case ast.ImportFrom(module, names, 0):
                yield from ((node.lineno, f"{module}.{alias.name}") for alias in names)
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(name)]
            ):
                yield node.lineno, name


def private_imports(source, packages):
    for line, name in imported_names(source):
        package, *inside = name.split(".")
        if package in packages and any(part.startswith("_") and not part.endswith("__") for part in inside):
            yield line, name


class PrivateNames(Contract):
    source_folder = fields.StringField()
    packages = fields.SetField(subfield=fields.StringField())
    allowed_importer = fields.StringField()

    def check(self, graph, verbose):
        folder = Path(self.source_folder)
        found = [
            f"{path}:{line} imports {name}"
            for path in sorted(folder.rglob("*.py"))
            if ".".join(path.relative_to(folder).with_suffix("").parts) != self.allowed_importer
            for line, name in private_imports(path.read_text("utf-8"), self.packages)
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(f"{line}: take it from {self.allowed_importer}")
