"""Lists the files that a split reads from an archive, as if the archive were a folder."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import iter_visible_files, list_dir, list_visible_files
from workflow_lib.core.formatting import join_with_and
from workflow_lib.formats.base import DatasetSettings
from workflow_lib.formats.source_splits import find_split_name, match_source_split
from workflow_lib.sources.archives import unpack
from workflow_lib.sources.text import UnreadableFileError

_NO_DATA = re.compile(
    r"(readme|licen[sc]e|copying|citation|changelog|notice)(\.\w+)?|thumbs\.db|desktop\.ini", re.IGNORECASE
)
_DOCCANO_UNANNOTATED = "unknown.jsonl"
"""Beside each annotator's file, doccano's export has this one for the texts that nobody has annotated."""
_CODE_SUFFIXES = (".py", ".sh", ".pl", ".ipynb")
"""A corpus often comes with an `eval.py` or a `train.sh`, which are no splits."""
MAX_NAMED_FILES = 5
"""The most files that a note on an archive names."""


def unpack_data(path: Path, name: str, folder: Path, max_members: int | None = None) -> tuple[Path, list[str]]:
    """Unpacks an archive without the files that are no data, such as a README. Returns their names too.

    The folder that is returned is `folder`, or the one inside it that holds everything.
    """
    folder.mkdir(parents=True, exist_ok=True)
    unpack(path, name, folder, max_members)
    files = list_visible_files(folder)
    ignored = [file for file in files if _NO_DATA.fullmatch(file.name) or "__MACOSX" in file.parts]
    if sum(file.suffix == ".jsonl" for file in files) > 1:
        ignored += [file for file in files if file.name == _DOCCANO_UNANNOTATED]
    for file in ignored:
        file.unlink()
    root = folder
    while len(inside := [entry for entry in list_dir(root) if _holds_data(entry)]) == 1 and inside[0].is_dir():
        root = inside[0]
    return root, [str(file.relative_to(folder)) for file in ignored if "__MACOSX" not in file.parts]


class SplitFiles(NamedTuple):
    """Lists the files that a split is read from, with each archive replaced by its members."""

    files: list[tuple[Path, str]]
    """Each file's path, and its name in messages, which for a member is like `corpus.zip/a.txt`."""
    origins: list[int]
    """For each file, the index of the given file that it is, or that it was unpacked from."""
    notes: list[str]
    """Lines for the user on the members that are not read."""


def unpack_archives(settings: DatasetSettings, given: Sequence[tuple[Path, str]], folder: Path) -> SplitFiles:
    """Unpacks those of the given files that are archives below `folder`. `given` has each file's path and name."""
    result = SplitFiles([], [], [])
    for index, (path, name) in enumerate(given):
        files, own = [(path, name)], folder / str(index)
        if settings.unpacks(path, name):
            try:
                members, notes = _list_archived_files(settings, path, name, own)
            except UnreadableFileError:
                raise
            except ShardlineError as error:
                raise UnreadableFileError(name, str(error).replace(f"{own}/", "").replace(str(own), "it")) from None
            files = [(member, f"{name}/{member.relative_to(own)}") for member in members]
            result.notes.extend(notes)
        result.files.extend(files)
        result.origins.extend([index] * len(files))
    return result


def _list_archived_files(
    settings: DatasetSettings, path: Path, name: str, folder: Path
) -> tuple[list[Path], list[str]]:
    """Unpacks an archive into `folder`. Returns the files to read, and a note if others are left out.

    If the members' names tell several splits apart, only those of the settings' split are read.
    """
    root, ignored = unpack_data(path, name, folder)
    by_split, sources = group_by_split(root), [root]
    if len(splits := list(filter(None, by_split))) > 1:
        split = match_source_split(settings.get_source_split(name), splits, name)
        sources = by_split[split] if split else [entry for split in splits for entry in by_split[split]]
        ignored += [str(entry.relative_to(folder)) for entry in by_split.get(None, ())]
    files = list(dict.fromkeys(file for source in sources for file in settings.list_files(source)))
    if not files:
        raise UnreadableFileError(name, f"holds no {settings.format} files.")
    return files, describe_unread(name, ignored)


def describe_unread(source: str, names: list[str]) -> list[str]:
    """Returns a note that these files of an archive or folder are not read, or none if there are no names."""
    shown = names[:MAX_NAMED_FILES] + [f"{len(names) - MAX_NAMED_FILES:,} more"] * (len(names) > MAX_NAMED_FILES)
    return [f"{source}: not read: {join_with_and(shown)}"] if names else []


def group_by_split(folder: Path) -> dict[str | None, list[Path]]:
    """Groups what a folder holds, at any depth, by the split that its name gives, or else under None.

    If most files of a kind name no split, then a name such as `blood_test.txt` is chance, and all go under None.
    """
    groups: dict[str | None, list[Path]] = {}
    for split, entry in _iter_named_entries(folder):
        groups.setdefault(split, []).append(entry)
    named = [entry for split, entries in groups.items() if split for entry in entries]
    suffixes = {entry.suffix for entry in named if entry.is_file()}
    is_chance = sum(entry.suffix in suffixes for entry in groups.get(None, ())) > len(named)
    return {None: [folder]} if is_chance else groups


def _iter_named_entries(folder: Path) -> Iterator[tuple[str | None, Path]]:
    for entry in filter(_holds_data, list_dir(folder)):
        split = None if entry.suffix in _CODE_SUFFIXES else find_split_name(entry.name)
        if split or entry.is_file():
            yield split, entry
        else:
            yield from _iter_named_entries(entry)


def _holds_data(entry: Path) -> bool:
    return not entry.name.startswith(".") and (entry.is_file() or any(iter_visible_files(entry)))
