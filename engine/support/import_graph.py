"""Find the Python files that a user's module imports, without executing it."""

import ast
import contextlib
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_INSTALL_DIRECTORIES = frozenset({"site-packages", "dist-packages"})
_IMPORT_FUNCTIONS = frozenset({"import_module", "__import__"})
_EXECUTING_FUNCTIONS = frozenset({"exec", "exec_module", "load_module", "run_path", "run_module", "addsitedir"})
_FALSE_ON_IMPORT = frozenset({"TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'"})


@dataclass
class ImportGraph:
    """The transitive imports of one file, excluding the standard library, Burnish and installed distributions."""

    root_file: Path
    modules: dict[Path, str] = field(default_factory=dict)
    """The module name of each imported file."""
    is_complete: bool = True
    """False if the code computes a module name or uses `sys.path`, so that it may import other files too."""

    @property
    def files(self) -> list[Path]:
        return sorted({self.root_file, *self.modules})

    def is_local(self, file: Path) -> bool:
        """Return whether `file` is imported from the directory of `root_file`, rather than from `sys.path`."""
        top_level = self.modules[file].partition(".")[0]
        directory = self.root_file.parent
        return file.is_relative_to(directory) and file.relative_to(directory).parts[0].partition(".")[0] == top_level


def build_import_graph(root_file: Path, search_path: Sequence[str]) -> ImportGraph:
    """Follow the imports of `root_file`, those in functions included. `search_path` stands for `sys.path`."""
    graph = ImportGraph(root_file)
    pending = [(root_file, "")]
    while pending:
        file, module_name = pending.pop()
        package = module_name if file.stem == "__init__" else module_name.rpartition(".")[0]
        for name in dict.fromkeys(_list_imported_names(file, package)):
            if name is None:
                graph.is_complete = False
                continue
            for imported_file, imported_name in _resolve_module(name, search_path):
                if imported_file not in graph.modules:
                    graph.modules[imported_file] = imported_name
                    pending.append((imported_file, imported_name))
    return graph


def _list_imported_names(file: Path, package: str) -> Iterator[str | None]:
    """Yield absolute module names, and None for each import that cannot be determined statically."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[ast.AST] = [ast.parse(file.read_bytes())] if file.suffix == ".py" else []
    except OSError, SyntaxError, ValueError:  # Executing the file reports the error.
        return
    while pending:
        node = pending.pop()
        match node:
            case ast.If(test=test) if ast.unparse(test) in _FALSE_ON_IMPORT:
                pending += node.orelse
                continue
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                with contextlib.suppress(ImportError):
                    parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in node.names)
            case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=names) | ast.Tuple(elts=names)):
                # `from package import *` imports the submodules that `__all__` lists.
                if file.stem == "__init__":
                    yield from (f"{package}.{name.value!s}" for name in names if isinstance(name, ast.Constant))
            case ast.Attribute(value=ast.Name(id="sys"), attr="path"):
                yield None
            case ast.Call(func=ast.Name(id=callee) | ast.Attribute(attr=callee)):
                match node.args:
                    case [ast.Constant(value=str(name))] if callee in _IMPORT_FUNCTIONS and not name.startswith("."):
                        yield name
                    case _ if callee in _IMPORT_FUNCTIONS | _EXECUTING_FUNCTIONS:
                        yield None
        pending += ast.iter_child_nodes(node)


def _resolve_module(name: str, search_path: Sequence[str]) -> Iterator[tuple[Path, str]]:
    """Yield the file and name of the module `name` and of each of its parent packages."""
    parts = name.split(".")
    if parts[0] in sys.stdlib_module_names or parts[0] == "burnish":
        return
    directories = [Path(entry).absolute() for entry in search_path]
    for depth, part in enumerate(parts, 1):
        file, directories = _find_module(part, directories)
        if depth == 1 and file is None:
            file = _find_editable_module(part)
            directories = directories if file is None else [file.parent] * (file.stem == "__init__")
        if file is not None:
            if _INSTALL_DIRECTORIES.intersection(file.parts):
                return
            yield file, ".".join(parts[:depth])


def _find_module(name: str, directories: Sequence[Path]) -> tuple[Path | None, list[Path]]:
    """Return a module's file, which is None for a namespace package, and the directories of its submodules."""
    for directory in directories:
        with contextlib.suppress(OSError):
            if (initializer := directory / name / "__init__.py").is_file():
                return initializer, [initializer.parent]
            for suffix in (*importlib.machinery.EXTENSION_SUFFIXES, ".py"):
                if (file := directory / f"{name}{suffix}").is_file():
                    return file, []
    return None, [directory / name for directory in directories if (directory / name).is_dir()]


def _find_editable_module(name: str) -> Path | None:
    """Query the import hooks, with which an editable install maps a package to its source directory."""
    for finder in sys.meta_path:
        if finder is not importlib.machinery.PathFinder:
            with contextlib.suppress(ImportError, AttributeError):
                if (spec := finder.find_spec(name, None)) and spec.origin and spec.has_location:
                    return Path(spec.origin)
    return None
