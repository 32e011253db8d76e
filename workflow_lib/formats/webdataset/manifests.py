"""How other tools lay out folders of shards, and what their manifests promise."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import iter_visible_files, list_dir
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.source_splits import KNOWN_SPLIT_NAMES

MANIFEST_NAMES = ("manifest.json", "shards.json", "local_manifest.json")
_PRISM_FOLDERS = {"shards": "train", "val_shards": "validation"}
_COMPRESSED_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2")


class TarManifestEntry(NamedTuple):
    num_samples: int | None
    num_bytes: int | None
    sha256: str | None


class TarManifest(NamedTuple):
    """What a manifest says of one folder. The totals are None where it also covers another."""

    path: Path
    shards: dict[str, TarManifestEntry]
    num_shards: int | None
    num_samples: int | None


def find_split_folders(root: Path) -> dict[str, Path]:
    found = list_dir(root, lambda name: name in _PRISM_FOLDERS or name in KNOWN_SPLIT_NAMES)
    return {_PRISM_FOLDERS.get(path.name, path.name): path for path in found if path.is_dir() and find_tars(path)}


def find_tars(folder: Path) -> list[Path]:
    tars = []
    for path in iter_visible_files(folder):
        if path.name.lower().endswith(_COMPRESSED_TAR_SUFFIXES):
            raise ShardlineError(f"{path} is compressed, so its samples cannot be read by offset. Unpack it to a .tar.")
        tars += [path] * (path.suffix.lower() == ".tar")
    return tars


def read_tar_manifest(folder: Path) -> TarManifest | None:
    """None where no manifest lists this folder's tars."""
    places = [(folder, "shards"), *([(folder.parent, folder.name)] if folder.name in _PRISM_FOLDERS else [])]
    for path, key in ((home / name, key) for home, key in places for name in MANIFEST_NAMES):
        if path.is_file():
            try:
                content = parse_json(path.read_bytes())
                content = {"shards": content} if isinstance(content, list) else content
                if isinstance(entries := content.get(key), list):
                    totals = content if key == "shards" and not _has_validation_shards(content) else {}
                    samples = _get_count(totals, "total_written", "total_samples", "num_samples")
                    return TarManifest(
                        path, dict(map(_parse_manifest_entry, entries)), _get_count(totals, "num_shards"), samples
                    )
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise ShardlineError(f"{path} is no readable manifest ({error}). Restore it, or remove it.") from None
    return None


def find_manifest_problems(root: Path, tars: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Those that show without reading a tar. `tars` are all that their folders hold."""
    present = set(tars)
    emptied = [held_out] if not find_tars(held_out := root / "val_shards") else []
    for folder in dict.fromkeys([*(tar.parent for tar in tars), *emptied]):
        if (listing := read_tar_manifest(folder)) is None:
            continue
        if listing.num_shards not in (None, len(listed := listing.shards)):
            yield listing.path, f"promises {listing.num_shards:,} shards, but lists {len(listed):,}. Correct it."
        for name, entry in listed.items():
            if (tar := folder / name) not in present:
                yield tar, "is in the manifest but not on disk. Copy it, or name the others with a brace pattern."
            elif entry.num_bytes not in (None, size := tar.stat().st_size):
                yield tar, f"has {size:,} bytes; the manifest says {entry.num_bytes:,}. Copy it again."
        for tar in tars:
            if tar.parent == folder and tar.name not in listed:
                yield tar, "is not in the manifest. Remove it, or name the tars with a brace pattern."


def _has_validation_shards(manifest: Mapping[str, Any]) -> bool:
    return bool(manifest.get("val_shards")) or manifest.get("num_train_shards") not in (
        None,
        manifest.get("num_shards"),
    )


def _get_count(fields: Mapping[str, Any], *names: str) -> int | None:
    return next((fields[name] for name in names if isinstance(fields.get(name), int) and fields[name] >= 0), None)


def _parse_manifest_entry(given: str | Mapping[str, Any]) -> tuple[str, TarManifestEntry]:
    fields: Mapping[str, Any] = {"name": given} if isinstance(given, str) else given
    samples = _get_count(fields, "samples", "nsamples", "num_samples")
    size = _get_count(fields, "bytes", "size_bytes", "filesize")
    name = fields.get("name") or fields.get("url") or fields["path"]
    return Path(name).name, TarManifestEntry(samples, size, fields.get("sha256"))
