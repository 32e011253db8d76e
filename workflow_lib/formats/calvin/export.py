"""What a LeRobot export's `meta/` says: its episodes, their files and their instructions."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.subsets import choose_subset
from workflow_lib.sources.text import UnreadableFile, read_lines

INFO, TASKS, EPISODES = "meta/info.json", "meta/tasks.jsonl", "meta/episodes.jsonl"
_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_RANGE = re.compile(r"(\d{1,8}):(\d{1,8})")
_NUMBER = re.compile(r"\{(episode_chunk|episode_index)(?::0(\d)d)?\}")
_INFO_TYPES: dict[str, type] = {"splits": dict, "features": dict, "chunks_size": int, "data_path": str}


class Export:
    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self.name = name

    @cached_property
    def info(self) -> dict[str, Any]:
        info = self._parsed("\n".join(line for _, line in self._lines(INFO)), INFO)
        if str(info.get("codebase_version")).startswith("v3"):
            message = "is of LeRobot's version 3, with many episodes in a file. Convert the export to version 2.1."
            raise UnreadableFile(f"{self.name}/{INFO}", message)
        for key, kind in _INFO_TYPES.items():
            if not isinstance(info.get(key) or kind(), kind):
                raise UnreadableFile(
                    f"{self.name}/{INFO}", f"has a `{key}` that is no {kind.__name__}. Export it again."
                )
        return info

    @cached_property
    def tasks(self) -> dict[int, Any]:
        return {number: row.get("task") for number, row in self._table(TASKS, "task_index").items()}

    def episodes(self, subset: str | None) -> dict[int, dict[str, Any]]:
        """Their lines of `episodes.jsonl`, by number."""
        listed, splits = self._table(EPISODES, "episode_index"), self.info.get("splits") or {}
        try:
            chosen = choose_subset(subset, splits, self.name)
        except ShardlineError as error:
            raise UnreadableFile(f"{self.name}/{INFO}", str(error)) from None
        ranges = sorted(
            (*map(int, found.groups()), name) for name in splits if (found := _RANGE.fullmatch(str(splits[name])))
        )
        for (_, end, first), (start, _, second) in pairwise(ranges):
            if int(start) < int(end):
                message = f"gives episode {start} to both '{first}' and '{second}'. Correct its `splits`."
                raise UnreadableFile(f"{self.name}/{INFO}", message)
        if chosen is None:
            return dict(sorted(listed.items()))
        if not (bounds := _RANGE.fullmatch(str(splits[chosen]))):
            raise UnreadableFile(f"{self.name}/{INFO}", f"has the split {splits[chosen]!r}. Write it as '0:100'.")
        numbers = range(int(bounds[1]), int(bounds[2]))
        if (lacking := next((number for number in numbers if number not in listed), None)) is not None:
            raise UnreadableFile(f"{self.name}/{EPISODES}", f"lacks episode {lacking} of '{chosen}'. Export it again.")
        return {number: listed[number] for number in numbers}

    def file_of(self, episode: int) -> str:
        numbers = {"episode_chunk": episode // (self.info.get("chunks_size") or 1000), "episode_index": episode}
        pattern = self.info.get("data_path") or _DATA_PATH
        return _NUMBER.sub(lambda found: str(numbers[found[1]]).zfill(int(found[2] or 0)), pattern)

    def files(self, subset: str | None) -> Iterator[Path]:
        return (self.root / name for name in (INFO, TASKS, EPISODES, *map(self.file_of, self.episodes(subset))))

    def _table(self, file: str, key: str) -> dict[int, dict[str, Any]]:
        rows = {}
        for number, line in self._lines(file):
            if line.strip():
                if not isinstance((row := self._parsed(line, f"{file}:{number}")).get(key), int):
                    raise UnreadableFile(f"{self.name}/{file}:{number}", f"has no whole number in `{key}`. Add it.")
                rows[row[key]] = row
        return rows

    def _lines(self, file: str) -> Iterator[tuple[int, str]]:
        if not (self.root / file).is_file():
            raise UnreadableFile(f"{self.name}/{file}", "is missing. Copy the whole export, with its meta folder.")
        return read_lines(self.root / file, f"{self.name}/{file}", "utf-8")

    def _parsed(self, text: str, place: str) -> dict[str, Any]:
        try:
            return dict(parse_json(text))
        except (ValueError, TypeError) as error:
            raise UnreadableFile(f"{self.name}/{place}", f"is no JSON object ({error}). Export it again.") from None
