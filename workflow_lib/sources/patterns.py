"""Expands a source such as `data/**/*.jsonl` or `part-{000..099}.tar` into paths."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from braceexpand import braceexpand

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir

_WILDCARD = re.compile(r"[*?]|\[.+\]")


def has_wildcard(name: str) -> bool:
    """Returns whether a name has `*`, `?` or `[...]`."""
    return bool(_WILDCARD.search(name))


def describe_missing_path(path: Path | str) -> str:
    """Returns the error for a path that a command was given. A `Path` has lost one of a URL's two slashes."""
    if re.match(r"(s3|gs|hf|https?):/", str(path)):
        return "This command reads only local files. Name the URL as a split's source in the config, or download it."
    return f"There is no file or folder {path}."


def is_pattern(source: str) -> bool:
    """Returns whether a source has wildcards or braces, and is not the name of a path that exists."""
    return bool(_WILDCARD.search(source) or "{" in source) and not Path(source).expanduser().exists()


def expand_pattern(source: str) -> list[str]:
    """Returns the paths that a source stands for: its braces in their order, and each glob's matches in name order.

    Raises if a glob matches nothing.
    """
    if not is_pattern(source):
        return [source]
    try:
        names = list(braceexpand(source, escape=False))
    except ValueError:
        raise ShardlineError(f"{source} has an unclosed brace. Write a range as {{000..099}}.") from None
    return [path for name in names for path in _expand_glob(name)]


def _expand_glob(name: str) -> list[str]:
    path = Path(name).expanduser()
    if not _WILDCARD.search(name) or path.exists():
        return [name]
    if not (matches := sorted(set(_iter_matches(Path(), path.parts)))):
        fix = "Check the pattern" if path.is_absolute() else f"Give the pattern from {Path.cwd()}"
        raise ShardlineError(f"no file or folder matches {name}. {fix}.")
    return list(map(str, matches))


def _iter_matches(base: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Walks with `list_dir`, since `glob` hangs on DAOS. As in a shell, a wildcard skips hidden names."""
    if not parts or parts == ("**",):  # a folder is read with all that is below it
        if base.exists() or base.is_symlink():  # a broken link is then reported as a missing file
            yield base
        return
    part, rest = parts[0], parts[1:]
    if not _WILDCARD.search(part) or (base / part).exists():
        yield from _iter_matches(base / part, rest)
    elif base.is_dir():
        children = list_dir(base, lambda name: part.startswith(".") or not name.startswith("."))
        if part == "**":
            yield from _iter_matches(base, rest)
        for child in children:
            if part == "**" and child.is_dir():
                yield from _iter_matches(child, parts)
            elif part != "**" and fnmatchcase(child.name, part):
                yield from _iter_matches(child, rest)
