"""SHA-256 of files, values and code, and seeds derived from them."""

import ast
import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from workflow_lib.core.files import visible_files

PACKAGE = Path(__file__).parent.parent


def canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def digest_value(value: object) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_folder(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): digest_file(path) for path in visible_files(folder)}


def changed_files(folder: Path, digests: dict[str, str]) -> list[str]:
    """The names that are missing, or no longer have their digest."""

    def is_intact(name: str) -> bool:
        return (folder / name).is_file() and digest_file(folder / name) == digests[name]

    with ThreadPoolExecutor() as pool:
        return [name for name, ok in zip(digests, pool.map(is_intact, digests), strict=True) if not ok]


def derive_seed(*parts: int | str) -> int:
    """Hashed, not added: seed 1 at epoch 2 must not repeat seed 2 at epoch 1."""
    return int(digest_value(parts)[:15], 16)


def digest_code(paths: Iterable[Path]) -> str:
    """Of Python files, or folders of them. Comments, docstrings and layout do not count."""
    files = [file for path in paths for file in (visible_files(path) if path.is_dir() else [path])]
    return digest_value([_meaning(file) for file in files if file.suffix in (".py", ".html", ".jinja")])


@cache
def _meaning(path: Path) -> str:
    source = path.read_text(encoding="utf-8")
    if path.suffix != ".py":
        return source
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return ast.unparse(tree)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
