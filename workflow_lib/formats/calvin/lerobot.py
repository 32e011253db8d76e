"""Reads the `meta/` folder of a LeRobot dataset, which lists its episodes, their files and their instructions."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.source_splits import match_source_split
from workflow_lib.sources.text import UnreadableFileError, read_lines

INFO_FILE, TASKS_FILE, EPISODES_FILE = "meta/info.json", "meta/tasks.jsonl", "meta/episodes.jsonl"
"""The paths of the metadata files, relative to the dataset's root folder."""
_DEFAULT_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_EPISODE_RANGE = re.compile(r"(\d{1,8}):(\d{1,8})")
_PATH_PLACEHOLDER = re.compile(r"\{(episode_chunk|episode_index)(?::0(\d)d)?\}")
_INFO_TYPES: dict[str, type] = {"splits": dict, "features": dict, "chunks_size": int, "data_path": str}


class LeRobotMetadata:
    """The metadata of the version 2 LeRobot dataset in `root`, which messages call `name`.

    Files are read on first use, and a missing or malformed one raises `UnreadableFileError`.
    """

    def __init__(self, root: Path, name: str) -> None:
        self.root, self.name = root, name

    @cached_property
    def info(self) -> dict[str, Any]:
        """The content of `info.json`."""
        info = self._parse_object("\n".join(line for _, line in self._read_lines(INFO_FILE)), INFO_FILE)
        if str(info.get("codebase_version")).startswith("v3"):
            raise self._error(INFO_FILE, "is of LeRobot's version 3, with many episodes in a file. Convert it to 2.1.")
        for key, kind in _INFO_TYPES.items():
            if info.get(key) and not isinstance(info[key], kind):
                raise self._error(INFO_FILE, f"has a `{key}` that is no {kind.__name__}. Export the dataset again.")
        return info

    @cached_property
    def tasks(self) -> dict[int, Any]:
        """The instruction of each task, by `task_index`."""
        return {index: row.get("task") for index, row in self._read_jsonl_by_key(TASKS_FILE, "task_index").items()}

    def read_episodes(self, split: str | None) -> dict[int, dict[str, Any]]:
        """Returns the rows of `episodes.jsonl` for a split, or all rows for None, by episode index.

        A dataset with fewer than two splits gives all its rows for any `split`, and so does the split `all`.
        Raises if the dataset's splits overlap, or if an episode of the split is not listed.
        """
        episodes, splits = self._read_jsonl_by_key(EPISODES_FILE, "episode_index"), self.info.get("splits") or {}
        try:
            chosen = match_source_split(split, splits, self.name)
        except ShardlineError as error:
            raise self._error(INFO_FILE, str(error)) from None
        matches = {name: _EPISODE_RANGE.fullmatch(str(text)) for name, text in splits.items()}
        ranges = {name: (int(match[1]), int(match[2])) for name, match in matches.items() if match}
        for left, right in pairwise(sorted(ranges, key=lambda name: (ranges[name], name))):
            if (start := ranges[right][0]) < ranges[left][1]:
                raise self._error(INFO_FILE, f"gives episode {start} to both '{left}' and '{right}'. Correct `splits`.")
        if chosen is None:
            return dict(sorted(episodes.items()))
        if chosen not in ranges:
            raise self._error(INFO_FILE, f"has the split {splits[chosen]!r}. Write it as a range, such as '0:100'.")
        for index in range(*ranges[chosen]):
            if index not in episodes:
                raise self._error(EPISODES_FILE, f"lacks episode {index} of '{chosen}'. Export the dataset again.")
        return {index: episodes[index] for index in range(*ranges[chosen])}

    def get_episode_file(self, episode: int) -> str:
        """Returns the path of an episode's Parquet file, relative to `root`."""
        numbers = {"episode_chunk": episode // (self.info.get("chunks_size") or 1000), "episode_index": episode}
        pattern = self.info.get("data_path") or _DEFAULT_DATA_PATH
        return _PATH_PLACEHOLDER.sub(lambda match: str(numbers[match[1]]).zfill(int(match[2] or 0)), pattern)

    def list_files(self, split: str | None) -> list[Path]:
        """Returns the metadata files, and then the file of each of the split's episodes."""
        names = [INFO_FILE, TASKS_FILE, EPISODES_FILE, *map(self.get_episode_file, self.read_episodes(split))]
        return [self.root / name for name in names]

    def _read_jsonl_by_key(self, file: str, key: str) -> dict[int, dict[str, Any]]:
        rows = {}
        for number, line in self._read_lines(file):
            if line.strip():
                row = self._parse_object(line, f"{file}:{number}")
                if not isinstance(row.get(key), int):
                    raise self._error(f"{file}:{number}", f"has no integer in `{key}`. Add one.")
                rows[row[key]] = row
        return rows

    def _read_lines(self, file: str) -> Iterator[tuple[int, str]]:
        if not (self.root / file).is_file():
            raise self._error(file, "is missing. Copy the whole dataset, with its meta folder.")
        return read_lines(self.root / file, f"{self.name}/{file}", "utf-8")

    def _parse_object(self, text: str, place: str) -> dict[str, Any]:
        try:
            return dict(parse_json(text))
        except (ValueError, TypeError) as error:
            raise self._error(place, f"is not a JSON object ({error}). Export the dataset again.") from None

    def _error(self, place: str, message: str) -> UnreadableFileError:
        return UnreadableFileError(f"{self.name}/{place}", message)
