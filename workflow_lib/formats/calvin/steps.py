"""Turns LeRobot episodes into rows. T frames give T - 1 steps: each frame's observation, with the next one's action."""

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
"""LeRobot's columns for the robot's state, which Shardline calls its pose, and for its action."""
_CAMERA_ALIASES = {"top": "head"}
"""Renames cameras to the names that PRISM's shards use."""


def read_step_rows(
    metadata: LeRobotMetadata, split: str | None, cameras: list[str] | None, counts: Counter[str]
) -> Iterator[Entry[Any]]:
    """Yields a row for each step of a split, and one `BadRow` for each episode that cannot be read.

    `cameras` names the image columns to read, or None for all. An entry's `line` counts through the whole split.
    A row has `cameras` (images by name), `instruction`, `pose`, `action`, `episode` (a hash of its content), `step`
    (from 0) and `steps` (the episode's number of steps, T - 1). The episodes are counted in `counts`.
    """
    lines = count(1)
    for name, feature in (metadata.info.get("features") or {}).items():
        if not cameras and isinstance(feature, dict) and feature.get("dtype") == "video":
            message = f"keeps `{name}` as video, which is not read. Export its frames as images, or set `cameras`."
            raise UnreadableFileError(f"{metadata.name}/{INFO_FILE}", message)
    for index, episode in metadata.read_episodes(split).items():
        file = metadata.get_episode_file(index)
        try:
            frames = _read_frames(metadata, file, index, episode)
            columns = _find_camera_columns(frames[0], cameras)
        except (RowError, UnreadableFileError) as error:
            message = error.message if isinstance(error, UnreadableFileError) else str(error)
            yield Entry(next(lines), BadRow(message, file), item=file)
            continue
        counts["episode" if len(frames) > 1 else "stepless episode"] += 1
        trajectory = [(frame[POSE_COLUMN], frame[ACTION_COLUMN]) for frame in frames]
        episode_id = short_digest(str([trajectory, [frames[0][column] for column in columns.values()]]).encode())
        for step, (frame, next_frame) in enumerate(pairwise(frames)):
            task = metadata.tasks.get(frame.get("task_index", -1))
            row = {
                "cameras": {name: frame[column] for name, column in columns.items()},
                "instruction": task or next(iter(episode.get("tasks") or ()), None),
                "pose": frame[POSE_COLUMN],
                "action": next_frame[ACTION_COLUMN],
                "episode": episode_id,
                "step": step,
                "steps": len(frames) - 1,
            }
            yield Entry(next(lines), row, item=f"{file}, frame {step}", same_shard_as_previous=step > 0)


def _read_frames(metadata: LeRobotMetadata, file: str, episode_index: int, episode: Row) -> list[Row]:
    """Returns an episode's frames. Raises `RowError` unless they are complete and in order."""
    if not (metadata.root / file).is_file():
        raise RowError("is missing. Copy the file, or set `on_error: skip` to go without the episode.")
    frames: list[Row] = [entry.raw for entry in read_arrow_rows(metadata.root / file, file, {})]
    if not frames or len(frames) != episode.get("length", len(frames)):
        raise RowError(f"has {len(frames)} frames, but episodes.jsonl says {episode.get('length')}. Export it again.")
    for column in (POSE_COLUMN, ACTION_COLUMN):
        if column not in frames[0]:
            raise RowError(f"has no column `{column}`. Rename the matching column. {did_you_mean(column, frames[0])}")
    for index, frame in enumerate(frames):
        actual = frame.get("episode_index", episode_index), frame.get("frame_index", index)
        if actual != (episode_index, index):
            raise RowError(f"has episode {actual[0]}'s frame {actual[1]} where frame {index} belongs. Export it again.")
    return frames


def _find_camera_columns(frame: Row, requested: list[str] | None) -> dict[str, str]:
    """Returns the column of each camera, by a short name such as `wrist`."""
    images = [column for column, value in frame.items() if isinstance(value, dict) and "bytes" in value]
    columns = requested or images or ["observation.images.top"]
    for column in columns:
        if column not in images:
            raise RowError(f"has no column of images called `{column}`. {did_you_mean(column, images)}")
    names = [column.rpartition(".")[2].lower() for column in columns]
    if len(set(names)) < len(names):
        names = [column.replace(".", "_").lower() for column in columns]
    aliases = {} if "head" in names else _CAMERA_ALIASES
    return {aliases.get(name, name): column for name, column in zip(names, columns, strict=True)}
