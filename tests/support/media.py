"""Small images, series, graphs and episodes, as files and as other tools' shards; and a tiny vision model."""

import io
import json
import tarfile

import numpy as np
import pyarrow
import torch
import transformers
from PIL import Image
from pyarrow import parquet

MEDIA_EXAMPLES = ["images", "time-series", "graphs", "robot"]
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def save_tiny_vit(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=4, **sizes)).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def colour_of(number):
    return list(COLOURS)[number % 3]


def picture(number, format="PNG", seed=0):
    """Of `colour_of(number)`, with noise that makes it unlike any other."""
    noise = np.random.RandomState([seed, number]).randint(-25, 25, (12, 16, 3))
    Image.fromarray((noise + COLOURS[colour_of(number)]).astype(np.uint8)).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def npy(values, dtype=np.float32):
    np.save(buffer := io.BytesIO(), np.array(values, dtype=dtype))
    return buffer.getvalue()


def write_images(folder, count, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        suffix, format = ("png", "PNG") if number % 2 else ("jpg", "JPEG")
        (folder / f"{number:03d}.{suffix}").write_bytes(picture(number, format, seed))
        (folder / f"{number:03d}.txt").write_text(f"{colour_of(number)}\n")
    return folder


def series_rows(count):
    def row(number):
        ramp = np.arange(6 + number % 7) * (1 if number % 2 else -1) + number
        series = [ramp.tolist(), (ramp**2).tolist()] if number % 3 else ramp.tolist()
        return {"series": series, "input": "Trend?", "output": "up" if number % 2 else "down"}

    return list(map(row, range(count)))


def graph_rows(count):
    def row(number):
        nodes = 3 + number % 5
        edges = [[node, (node + 1) % nodes] for node in range(nodes - number % 2)]
        return {
            "nodes": [number + node for node in range(nodes)],
            "edges": edges,
            "caption": ("ring", "chain")[number % 2],
        }

    return list(map(row, range(count)))


def write_export(root, lengths, seed=0, splits=None):
    """In LeRobot's layout. A pose and an action begin with their episode and frame."""
    for folder in ("meta", "data/chunk-000"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for episode, length in enumerate(lengths):
        rows = [
            {
                "observation.images.top": {"bytes": picture(100 * episode + frame, seed=seed), "path": None},
                "observation.images.wrist": {"bytes": picture(frame, seed=seed + 50), "path": None},
                "observation.state": [episode, frame, 0.5 + seed],
                "action": [float(episode), float(frame)],
                "task_index": episode % 2,
                "frame_index": frame,
                "episode_index": episode,
            }
            for frame in range(length)
        ]
        parquet.write_table(pyarrow.Table.from_pylist(rows), root / f"data/chunk-000/episode_{episode:06d}.parquet")
    tables = {
        "info.json": [{"splits": splits or {"train": f"0:{len(lengths)}"}}],
        "tasks.jsonl": [{"task_index": 0, "task": "open the drawer"}, {"task_index": 1, "task": "push"}],
        "episodes.jsonl": [{"episode_index": number, "length": length} for number, length in enumerate(lengths)],
    }
    for name, rows in tables.items():
        (root / "meta" / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return root


def observation(folder):
    """For `shardline predict`, of a model that was trained on such an export."""
    (path := folder / "view.png").write_bytes(picture(0))
    return {"cameras": {"head": str(path), "wrist": str(path)}, "pose": [0, 1, 0.5], "instruction": "push"}


def write_tar(path, members):
    """From pairs of a name and its bytes, its text, or a value for JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, value in members:
            payload = (
                value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
            )
            (header := tarfile.TarInfo(name)).size = len(payload)
            tar.addfile(header, io.BytesIO(payload))
    return path


def image_members(numbers):
    return [
        member
        for number in numbers
        for member in ((f"{number:08d}.png", picture(number)), (f"{number:08d}.txt", colour_of(number)))
    ]


def step_members(episode, steps):
    def members(step):
        values = {
            "head.jpg": picture(step, "JPEG", episode),
            "wrist.jpg": picture(step + 1, "JPEG", episode),
            "pose.npy": npy([episode, step, 1]),
            "action.npy": npy([step, episode]),
            "instruction.txt": "push the block",
            "meta.json": {"episode": episode, "step": step, "task_index": 0},
        }
        return [(f"ep{episode:06d}_s{step:04d}.{suffix}", value) for suffix, value in values.items()]

    return [member for step in steps for member in members(step)]
