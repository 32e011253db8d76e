"""Finds the tars and splits in a folder of shards from another tool, and reads and checks the folder's manifest.

PRISM is one such tool. Its layout has the folders `shards` and `val_shards`, with one manifest next to them.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir, list_visible_files
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.source_splits import KNOWN_SPLIT_NAMES

MANIFEST_NAMES = ("manifest.json", "shards.json", "local_manifest.json")
"""The file names that a manifest may have, in order of precedence."""
_PRISM_FOLDERS = {"shards": "train", "val_shards": "validation"}
_COMPRESSED_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2")


class TarManifestEntry(NamedTuple):
    """What a manifest says about one tar. A value that the manifest leaves out is None."""

    num_samples: int | None
    num_bytes: int | None
    sha256: str | None


class TarManifest(NamedTuple):
    """What a manifest says about one folder's tars. The totals are None if they also cover another folder."""

    path: Path
    shards: dict[str, TarManifestEntry]
    """The entry of each tar, by file name."""
    num_shards: int | None
    """The number of tars that the manifest states, which may differ from how many it lists. None if it states none."""
    num_samples: int | None
    """The total number of samples that the manifest states, or None if it states none."""


def find_split_folders(root: Path) -> dict[str, Path]:
    """Returns, by split name, the subfolders that hold tars and are named like a split, such as `val`.

    The key is the folder's own name, except that `shards` gives `train` and `val_shards` gives `validation`.
    """
    paths = list_dir(root, lambda name: name in _PRISM_FOLDERS or name in KNOWN_SPLIT_NAMES)
    return {_PRISM_FOLDERS.get(path.name, path.name): path for path in paths if path.is_dir() and find_tars(path)}


def find_tars(folder: Path) -> list[Path]:
    """Returns the `.tar` files at any depth under a folder. Raises if there is a compressed tar."""
    paths = list_visible_files(folder)
    for path in paths:
        if path.name.lower().endswith(_COMPRESSED_TAR_SUFFIXES):
            raise ShardlineError(f"{path} is compressed, so its samples cannot be read by offset. Unpack it to a .tar.")
    return [path for path in paths if path.suffix.lower() == ".tar"]


def read_tar_manifest(folder: Path) -> TarManifest | None:
    """Returns the manifest that lists a folder's tars, or None. In PRISM's layout it lies in the parent folder."""
    candidates = [(folder / name, "shards") for name in MANIFEST_NAMES]
    if folder.name in _PRISM_FOLDERS:
        candidates += [(folder.parent / name, folder.name) for name in MANIFEST_NAMES]
    for path, key in candidates:
        try:
            content: Any = parse_json(path.read_bytes()) if path.is_file() else {}
            content = {"shards": content} if isinstance(content, list) else content
            if isinstance(content.get(key), list):
                shards = dict(map(_parse_manifest_entry, content[key]))
                totals = content if key == "shards" and not _has_validation_shards(content) else {}
                num_samples = _get_count(totals, "total_written", "total_samples", "num_samples")
                return TarManifest(path, shards, _get_count(totals, "num_shards"), num_samples)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ShardlineError(f"{path} is no readable manifest ({error}). Restore it, or remove it.") from None
    return None


def find_manifest_problems(root: Path, tars: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Yields a path and a message for each tar that is missing, unlisted or of another size than its manifest says.

    No tar is opened. `root` is the source's folder, above any split folders. `tars` must include every tar of their
    folders.
    """
    present, folders = set(tars), [tar.parent for tar in tars]
    if not find_tars(root / "val_shards"):  # the manifest may list validation shards that are all missing
        folders.append(root / "val_shards")
    for folder in dict.fromkeys(folders):
        if (manifest := read_tar_manifest(folder)) is None:
            continue
        if manifest.num_shards not in (None, len(manifest.shards)):
            yield manifest.path, f"promises {manifest.num_shards:,} shards, but lists {len(manifest.shards):,}. Fix it."
        for name, entry in manifest.shards.items():
            if (tar := folder / name) not in present:
                yield tar, "is in the manifest but not on disk. Copy it, or name the other tars with a brace pattern."
            elif entry.num_bytes not in (None, tar.stat().st_size):
                yield tar, f"has {tar.stat().st_size:,} bytes; the manifest says {entry.num_bytes:,}. Copy it again."
        for tar in tars:
            if tar.parent == folder and tar.name not in manifest.shards:
                yield tar, "is not in the manifest. Remove it, or name the tars with a brace pattern."


def _has_validation_shards(content: Mapping[str, Any]) -> bool:
    return bool(content.get("val_shards")) or content.get("num_train_shards") not in (None, content.get("num_shards"))


def _get_count(fields: Mapping[str, Any], *names: str) -> int | None:
    return next((fields[name] for name in names if isinstance(fields.get(name), int) and fields[name] >= 0), None)


def _parse_manifest_entry(entry: str | Mapping[str, Any]) -> tuple[str, TarManifestEntry]:
    fields: Mapping[str, Any] = {"name": entry} if isinstance(entry, str) else entry
    num_samples = _get_count(fields, "samples", "nsamples", "num_samples")
    num_bytes = _get_count(fields, "bytes", "size_bytes", "filesize")
    name = fields.get("name") or fields.get("url") or fields["path"]
    return Path(name).name, TarManifestEntry(num_samples, num_bytes, fields.get("sha256"))
