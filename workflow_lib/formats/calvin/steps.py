"""An episode of T frames gives T - 1 steps: each frame's observation, with the next frame's action."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.media import short_digest
from workflow_lib.formats.base import Entry
from workflow_lib.formats.calvin.lerobot import INFO_FILE, LeRobotMetadata
from workflow_lib.formats.rows.arrow import read_arrow_rows
from workflow_lib.formats.rows.schema import BadRow, Row, RowError
from workflow_lib.sources.text import UnreadableFileError

POSE_COLUMN, ACTION_COLUMN = "observation.state", "action"
_CAMERA_ALIASES = {"top": "head"}
"""As PRISM's shards call them."""


def read_step_rows(
    metadata: LeRobotMetadata, split: str | None, cameras: list[str] | None, counts: Counter[str]
) -> Iterator[Entry[Any]]:
    """A step's line counts through the split."""
    lines = count(1)
    if not cameras and (
        videos := [n for n, f in metadata.info.get("features", {}).items() if f.get("dtype") == "video"]
    ):
        message = f"keeps `{videos[0]}` as video, which is not read. Export its frames as images, or set `cameras`."
        raise UnreadableFileError(f"{metadata.name}/{INFO_FILE}", message)
    for number, listed in metadata.read_episodes(split).items():
        file = metadata.get_episode_file(number)
        try:
            frames = _read_frames(metadata, file, number, listed)
            columns = _find_camera_columns(frames[0], cameras)
        except (RowError, UnreadableFileError) as error:
            message = str(error) if isinstance(error, RowError) else "is cut short, or no Parquet file. Copy it again."
            yield Entry(next(lines), BadRow(message, file), item=file)
            continue
        counts["episode" if len(frames) > 1 else "stepless episode"] += 1
        moves = [(frame[POSE_COLUMN], frame[ACTION_COLUMN]) for frame in frames]
        episode = short_digest(str([moves, [frames[0][column] for column in columns.values()]]).encode())
        for step, (now, following) in enumerate(pairwise(frames)):
            row = {
                "cameras": {name: now[column] for name, column in columns.items()},
                "instruction": metadata.tasks.get(now.get("task_index", -1))
                or next(iter(listed.get("tasks") or ()), None),
                "pose": now[POSE_COLUMN],
                "action": following[ACTION_COLUMN],
                "episode": episode,
                "step": step,
                "steps": len(frames) - 1,
            }
            yield Entry(next(lines), row, item=f"{file}, frame {step}", same_shard_as_previous=step > 0)


def _read_frames(export: LeRobotMetadata, file: str, number: int, listed: Row) -> list[Row]:
    if not (export.root / file).is_file():
        raise RowError("is missing. Copy it, or set `on_error: skip` to go without it.")
    frames: list[Row] = [entry.raw for entry in read_arrow_rows(export.root / file, file, {})]
    if not frames or len(frames) != listed.get("length", len(frames)):
        raise RowError(f"has {len(frames)} frames, but episodes.jsonl says {listed.get('length')}. Export it again.")
    for column in (POSE_COLUMN, ACTION_COLUMN):
        if column not in frames[0]:
            raise RowError(f"has no column `{column}`. Rename the one that holds it. {did_you_mean(column, frames[0])}")
    for row, frame in enumerate(frames):
        found = frame.get("episode_index", number), frame.get("frame_index", row)
        if found != (number, row):
            raise RowError(f"has episode {found[0]}'s frame {found[1]} where frame {row} belongs. Export it again.")
    return frames


def _find_camera_columns(frame: Row, wanted: list[str] | None) -> dict[str, str]:
    images = [column for column, value in frame.items() if isinstance(value, dict) and "bytes" in value]
    for column in wanted or ([] if images else ["observation.images.top"]):
        if column not in images:
            raise RowError(f"has no column of images called `{column}`. {did_you_mean(column, images)}")
    names = [column.rpartition(".")[2].lower() for column in wanted or images]
    if len(set(names)) < len(names):
        names = [column.replace(".", "_").lower() for column in wanted or images]
    renamed = {} if "head" in names else _CAMERA_ALIASES
    return {renamed.get(name, name): column for name, column in zip(names, wanted or images, strict=True)}
