"""Computes digests of Python code, and finds the files that a module reaches through its imports."""

import ast
import json
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.digests import PACKAGE_DIR, digest_value
from workflow_lib.core.files import atomic_write_text, list_visible_files

TEMPLATE_SUFFIXES = (".html", ".jinja")
"""Files with these suffixes count as code, and are hashed as plain text."""
_LIBRARY_FOLDERS = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib")}


class ParsedModule(NamedTuple):
    """Holds the digest, the imports and the attribute names of one source file."""

    ast_digest: str
    """The digest of the syntax tree, which ignores comments, docstrings and layout."""
    imports: dict[str, list[str]]
    """The imported dotted names, by the outermost function around the import. Module level has the empty key."""
    attributes: list[str]
    """Every name that follows a dot in the file. `find_imported_files` takes these as the methods that it calls."""


def digest_code(paths: Iterable[Path]) -> str:
    """Returns one digest for the given Python files and templates, or for those in the given folders.

    Comments, docstrings and layout do not count, so that editing them reruns no job.
    """
    return digest_value([parse_module(file).ast_digest for file in _code_files(paths)])


def find_imported_files(
    roots: Iterable[Path], lazy_methods: Collection[str] = (), skip: Collection[Path] = ()
) -> list[Path]:
    """Lists the roots and the files that they import, directly or not, from Shardline or from beside a plugin.

    An import inside a function counts too. If that function's name is in `lazy_methods`, the import counts only when
    some listed file calls a method of that name. Files under the folders in `skip` are neither listed nor followed.
    """
    found, called = set[Path](), set[str]()
    uncalled = defaultdict[str, list[Path]](list)
    waiting = _code_files(roots)
    while waiting:
        if (file := waiting.pop()) in found or any(map(file.is_relative_to, skip)):
            continue
        found.add(file)
        module = parse_module(file)
        called.update(module.attributes)
        for function, names in module.imports.items():
            (uncalled[function] if function in lazy_methods else waiting).extend(_resolve_imports(file, tuple(names)))
        waiting += [path for method in called & uncalled.keys() for path in uncalled.pop(method)]
    folders = {file.parent for file in found if file.parent.is_relative_to(PACKAGE_DIR) and file.parent != PACKAGE_DIR}
    found.update(template for folder in folders for template in _list_templates(folder))
    # This order does not depend on where the files are installed.
    return sorted(found, key=lambda file: (file.name, parse_module(file).ast_digest))


def find_plugin_root(file: Path) -> Path:
    """Returns the outermost package that contains a plugin's module, or the module itself if it is in no package."""
    while (file.parent / "__init__.py").exists():
        file = file.parent
    return file


class PluginDigests(NamedTuple):
    """Holds the digests of a plugin's code, with which an edit to the plugin is noticed."""

    source_digest: str
    """The digest of a plugin's module, or of its whole package."""
    imports_digest: str | None
    """The digest of the user's other modules that the plugin imports, or None if there are none."""

    @classmethod
    def from_file(cls, file: Path) -> "PluginDigests":
        """Computes the digests of the plugin that the module `file` belongs to."""
        root = find_plugin_root(file)
        helpers = [path for path in find_imported_files([root], skip=[PACKAGE_DIR]) if not path.is_relative_to(root)]
        return cls(digest_code([root]), digest_code(helpers) if helpers else None)


@cache
def parse_module(path: Path) -> ParsedModule:
    """Parses a Python file, or only hashes a template.

    For Shardline's modules the result is cached beside their bytecode, since parsing them all takes seconds.
    """
    # Python also imports a file that has a byte order mark, or that declares another encoding.
    source = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
    if path.suffix != ".py":
        return ParsedModule(digest_value(source), {}, [])
    key, cache_file = digest_value([sys.version, source]), path.parent / "__pycache__" / f"{path.stem}.parsed.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return ParsedModule(*json.loads(cache_file.read_bytes())[key])
    module = _parse_source(source)
    if path.is_relative_to(PACKAGE_DIR):
        with suppress(OSError):  # as for bytecode, the folder may be read-only
            atomic_write_text(cache_file, json.dumps({key: module}))
    return module


def _parse_source(source: str) -> ParsedModule:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a file that is being edited must not stop a job that never imports it
        return ParsedModule(digest_value(source), {}, [])
    imports, attributes = defaultdict[str, list[str]](list), set[str]()
    for function, name in _iter_imports(tree):
        imports[function].append(name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            attributes.add(node.attr)
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return ParsedModule(digest_value(ast.unparse(tree)), dict(imports), sorted(attributes))


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _iter_imports(node: ast.AST, function: str = "") -> Iterator[tuple[str, str]]:
    """Yields the enclosing function and the dotted name of each import. `from a import b` gives both a and a.b.

    The body of an `if TYPE_CHECKING` never runs, and is skipped.
    """
    if isinstance(node, ast.Import):
        yield from ((function, alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        prefix = f"{module}." if node.module else module
        yield from ((function, name) for name in [module, *(prefix + alias.name for alias in node.names)])
    elif isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
        yield from (found for child in node.orelse for found in _iter_imports(child, function))
    else:
        inner = function or (node.name if isinstance(node, ast.FunctionDef) else "")
        for child in ast.iter_child_nodes(node):
            yield from _iter_imports(child, inner)


@cache
def _resolve_imports(importer: Path, names: tuple[str, ...]) -> list[Path]:
    """Finds the files of imported names without importing them. Installed libraries are left out."""
    is_plugin = not importer.is_relative_to(PACKAGE_DIR)
    user_folders = {find_plugin_root(importer).parent, Path.cwd()} - _LIBRARY_FOLDERS if is_plugin else set()
    files: list[Path] = []
    for name in names:
        parts = name.lstrip(".").split(".")
        if level := len(name) - len(name.lstrip(".")):
            folders = {importer.parents[level - 1]}
        else:
            folders = {PACKAGE_DIR.parent} if parts[0] == PACKAGE_DIR.name else user_folders
        # Python also runs the packages above a module. Shardline's own hold only docstrings and registered settings.
        depths = range(1, len(parts) + 1) if folders is user_folders else [len(parts)]
        for path in (folder.joinpath(*parts[:depth]) for folder in folders for depth in depths):
            files += filter(Path.is_file, [path / "__init__.py", path.with_name(f"{path.name}.py")])
    return files


def _code_files(paths: Iterable[Path]) -> list[Path]:
    files = (file for path in paths for file in (list_visible_files(path) if path.is_dir() else [path]))
    return [file for file in files if file.suffix in (".py", *TEMPLATE_SUFFIXES)]


@cache
def _list_templates(folder: Path) -> list[Path]:
    return [file for file in list_visible_files(folder) if file.suffix in TEMPLATE_SUFFIXES]
