"""An episode of T frames gives T - 1 steps: each frame's observation, with the next frame's action."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any

from workflow_lib.core.errors import suggest
from workflow_lib.core.media import short_digest
from workflow_lib.formats.base import Entry
from workflow_lib.formats.calvin.export import INFO, Export
from workflow_lib.formats.rows.arrow import arrow_rows
from workflow_lib.formats.rows.shape import BadRow, Row, RowError
from workflow_lib.sources.text import UnreadableFile

POSE, ACTION = "observation.state", "action"
_CAMERA_NAMES = {"top": "head"}
"""As PRISM's shards call them."""


def step_rows(
    export: Export, subset: str | None, cameras: list[str] | None, counts: Counter[str]
) -> Iterator[Entry[Any]]:
    """A step's line counts through the split."""
    lines = count(1)
    if not cameras and (videos := [n for n, f in export.info.get("features", {}).items() if f.get("dtype") == "video"]):
        message = f"keeps `{videos[0]}` as video, which is not read. Export its frames as images, or set `cameras`."
        raise UnreadableFile(f"{export.name}/{INFO}", message)
    for number, listed in export.episodes(subset).items():
        file = export.file_of(number)
        try:
            frames = _frames(export, file, number, listed)
            columns = _camera_columns(frames[0], cameras)
        except (RowError, UnreadableFile) as error:
            message = str(error) if isinstance(error, RowError) else "is cut short, or no Parquet file. Copy it again."
            yield Entry(next(lines), BadRow(message, file), item=file)
            continue
        counts["episode" if len(frames) > 1 else "stepless episode"] += 1
        moves = [(frame[POSE], frame[ACTION]) for frame in frames]
        episode = short_digest(str([moves, [frames[0][column] for column in columns.values()]]).encode())
        for step, (now, following) in enumerate(pairwise(frames)):
            row = {
                "cameras": {name: now[column] for name, column in columns.items()},
                "instruction": export.tasks.get(now.get("task_index", -1))
                or next(iter(listed.get("tasks") or ()), None),
                "pose": now[POSE],
                "action": following[ACTION],
                "episode": episode,
                "step": step,
                "steps": len(frames) - 1,
            }
            yield Entry(next(lines), row, item=f"{file}, frame {step}", continues=step > 0)


def _frames(export: Export, file: str, number: int, listed: Row) -> list[Row]:
    if not (export.root / file).is_file():
        raise RowError("is missing. Copy it, or set `on_error: skip` to go without it.")
    frames: list[Row] = [entry.raw for entry in arrow_rows(export.root / file, file, {})]
    if not frames or len(frames) != listed.get("length", len(frames)):
        raise RowError(f"has {len(frames)} frames, but episodes.jsonl says {listed.get('length')}. Export it again.")
    for column in (POSE, ACTION):
        if column not in frames[0]:
            raise RowError(f"has no column `{column}`. Rename the one that holds it. {suggest(column, frames[0])}")
    for row, frame in enumerate(frames):
        found = frame.get("episode_index", number), frame.get("frame_index", row)
        if found != (number, row):
            raise RowError(f"has episode {found[0]}'s frame {found[1]} where frame {row} belongs. Export it again.")
    return frames


def _camera_columns(frame: Row, wanted: list[str] | None) -> dict[str, str]:
    images = [column for column, value in frame.items() if isinstance(value, dict) and "bytes" in value]
    for column in wanted or ([] if images else ["observation.images.top"]):
        if column not in images:
            raise RowError(f"has no column of images called `{column}`. {suggest(column, images)}")
    names = [column.rpartition(".")[2].lower() for column in wanted or images]
    if len(set(names)) < len(names):
        names = [column.replace(".", "_").lower() for column in wanted or images]
    renamed = {} if "head" in names else _CAMERA_NAMES
    return {renamed.get(name, name): column for name, column in zip(names, wanted or images, strict=True)}
