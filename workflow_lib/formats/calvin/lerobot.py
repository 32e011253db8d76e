"""What a LeRobot export's `meta/` says: its episodes, their files and their instructions."""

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
_DEFAULT_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_EPISODE_RANGE = re.compile(r"(\d{1,8}):(\d{1,8})")
_PATH_PLACEHOLDER = re.compile(r"\{(episode_chunk|episode_index)(?::0(\d)d)?\}")
_INFO_TYPES: dict[str, type] = {"splits": dict, "features": dict, "chunks_size": int, "data_path": str}


class LeRobotMetadata:
    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self.name = name

    @cached_property
    def info(self) -> dict[str, Any]:
        info = self._parse_object("\n".join(line for _, line in self._read_lines(INFO_FILE)), INFO_FILE)
        if str(info.get("codebase_version")).startswith("v3"):
            message = "is of LeRobot's version 3, with many episodes in a file. Convert the export to version 2.1."
            raise UnreadableFileError(f"{self.name}/{INFO_FILE}", message)
        for key, kind in _INFO_TYPES.items():
            if not isinstance(info.get(key) or kind(), kind):
                raise UnreadableFileError(
                    f"{self.name}/{INFO_FILE}", f"has a `{key}` that is no {kind.__name__}. Export it again."
                )
        return info

    @cached_property
    def tasks(self) -> dict[int, Any]:
        return {number: row.get("task") for number, row in self._read_jsonl_by_key(TASKS_FILE, "task_index").items()}

    def read_episodes(self, split: str | None) -> dict[int, dict[str, Any]]:
        """Their lines of `episodes.jsonl`, by number."""
        listed, splits = self._read_jsonl_by_key(EPISODES_FILE, "episode_index"), self.info.get("splits") or {}
        try:
            chosen = match_source_split(split, splits, self.name)
        except ShardlineError as error:
            raise UnreadableFileError(f"{self.name}/{INFO_FILE}", str(error)) from None
        ranges = sorted(
            (*map(int, found.groups()), name)
            for name in splits
            if (found := _EPISODE_RANGE.fullmatch(str(splits[name])))
        )
        for (_, end, first), (start, _, second) in pairwise(ranges):
            if int(start) < int(end):
                message = f"gives episode {start} to both '{first}' and '{second}'. Correct its `splits`."
                raise UnreadableFileError(f"{self.name}/{INFO_FILE}", message)
        if chosen is None:
            return dict(sorted(listed.items()))
        if not (bounds := _EPISODE_RANGE.fullmatch(str(splits[chosen]))):
            raise UnreadableFileError(
                f"{self.name}/{INFO_FILE}", f"has the split {splits[chosen]!r}. Write it as '0:100'."
            )
        numbers = range(int(bounds[1]), int(bounds[2]))
        if (lacking := next((number for number in numbers if number not in listed), None)) is not None:
            raise UnreadableFileError(
                f"{self.name}/{EPISODES_FILE}", f"lacks episode {lacking} of '{chosen}'. Export it again."
            )
        return {number: listed[number] for number in numbers}

    def get_episode_file(self, episode: int) -> str:
        numbers = {"episode_chunk": episode // (self.info.get("chunks_size") or 1000), "episode_index": episode}
        pattern = self.info.get("data_path") or _DEFAULT_DATA_PATH
        return _PATH_PLACEHOLDER.sub(lambda found: str(numbers[found[1]]).zfill(int(found[2] or 0)), pattern)

    def list_files(self, split: str | None) -> Iterator[Path]:
        return (
            self.root / name
            for name in (INFO_FILE, TASKS_FILE, EPISODES_FILE, *map(self.get_episode_file, self.read_episodes(split)))
        )

    def _read_jsonl_by_key(self, file: str, key: str) -> dict[int, dict[str, Any]]:
        rows = {}
        for number, line in self._read_lines(file):
            if line.strip():
                if not isinstance((row := self._parse_object(line, f"{file}:{number}")).get(key), int):
                    raise UnreadableFileError(
                        f"{self.name}/{file}:{number}", f"has no whole number in `{key}`. Add it."
                    )
                rows[row[key]] = row
        return rows

    def _read_lines(self, file: str) -> Iterator[tuple[int, str]]:
        if not (self.root / file).is_file():
            raise UnreadableFileError(f"{self.name}/{file}", "is missing. Copy the whole export, with its meta folder.")
        return read_lines(self.root / file, f"{self.name}/{file}", "utf-8")

    def _parse_object(self, text: str, place: str) -> dict[str, Any]:
        try:
            return dict(parse_json(text))
        except (ValueError, TypeError) as error:
            raise UnreadableFileError(
                f"{self.name}/{place}", f"is no JSON object ({error}). Export it again."
            ) from None
