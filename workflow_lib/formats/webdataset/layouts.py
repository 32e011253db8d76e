"""How other tools lay out folders of shards, and what their manifests promise."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children, walk
from workflow_lib.formats.subsets import SPLIT_NAMES

MANIFESTS = ("manifest.json", "shards.json", "local_manifest.json")
_PRISM_FOLDERS = {"shards": "train", "val_shards": "validation"}
_COMPRESSED = (".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2")


class Listed(NamedTuple):
    samples: int | None
    bytes: int | None
    sha256: str | None


def split_folders(root: Path) -> dict[str, Path]:
    found = children(root, lambda name: name in _PRISM_FOLDERS or name in SPLIT_NAMES)
    return {_PRISM_FOLDERS.get(path.name, path.name): path for path in found if path.is_dir() and tars_in(path)}


def tars_in(folder: Path) -> list[Path]:
    tars = []
    for path in walk(folder):
        if path.name.endswith(_COMPRESSED):
            raise ShardlineError(f"{path} is compressed, so its samples cannot be read by offset. Unpack it to a .tar.")
        tars += [path] * (path.suffix == ".tar")
    return tars


def listed_shards(folder: Path) -> dict[str, Listed] | None:
    """By name. None where no manifest lists this folder's tars."""
    places = [(folder, "shards"), *([(folder.parent, folder.name)] if folder.name in _PRISM_FOLDERS else [])]
    for path, key in ((home / name, key) for home, key in places for name in MANIFESTS):
        if path.is_file():
            try:
                content = json.loads(path.read_bytes())
                entries = content.get(key) if isinstance(content, dict) else None
                if isinstance(entries, list):
                    return dict(map(_entry, entries))
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise ShardlineError(f"{path} is no readable manifest ({error}). Restore it, or remove it.") from None
    return None


def manifest_problems(tars: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Those that show without reading a tar. `tars` are all that their folders hold."""
    present = set(tars)
    for folder in dict.fromkeys(tar.parent for tar in tars):
        if (listed := listed_shards(folder)) is None:
            continue
        for name, entry in listed.items():
            if (tar := folder / name) not in present:
                yield tar, "is in the manifest but not on disk. Copy it, or name the others with a brace pattern."
            elif entry.bytes not in (None, size := tar.stat().st_size):
                yield tar, f"has {size:,} bytes; the manifest says {entry.bytes:,}. Copy it again."
        for tar in tars:
            if tar.parent == folder and tar.name not in listed:
                yield tar, "is not in the manifest. Remove it, or name the tars with a brace pattern."


def _entry(given: str | Mapping[str, Any]) -> tuple[str, Listed]:
    fields: Mapping[str, Any] = {"name": given} if isinstance(given, str) else given
    samples, size = (
        next((fields[name] for name in names if isinstance(fields.get(name), int) and fields[name] >= 0), None)
        for names in (("samples", "nsamples", "num_samples"), ("bytes", "size_bytes", "filesize"))
    )
    name = fields.get("name") or fields.get("url") or fields["path"]
    return Path(name).name, Listed(samples, size, fields.get("sha256"))
