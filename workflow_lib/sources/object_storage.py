"""Lists and downloads objects in S3, Google Cloud Storage and the Hugging Face hub, through fsspec.

Credentials come from each service's usual variables and files, and never from the config.
"""

import errno
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from braceexpand import braceexpand

from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.core.files import atomic_file, atomic_write_text
from workflow_lib.sources.patterns import has_wildcard
from workflow_lib.sources.settings import ObjectSource

_ANONYMOUS: dict[str, dict[str, Any]] = {"s3": {"anon": True}, "gs": {"token": "anon"}, "hf": {"token": False}}
_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
_VERSION_KEYS = ("generation", "ETag", "blob_id")
"""What changes with an object's content, in Google Cloud Storage, in S3 and on the hub."""
_BLOCK_BYTES = 1 << 25

log = logging.getLogger(__name__)


class StoredObject(NamedTuple):
    """Describes one object as a listing shows it."""

    uri: str
    version: str
    size: int


class _ServiceError(ShardlineError):
    """The service could not be reached, or refused a request."""


def list_objects(source: ObjectSource, listings_dir: Path) -> list[StoredObject]:
    """Returns the objects that a source stands for now, in name order.

    If the service cannot be reached, it warns and returns the last listing, which is kept in `listings_dir`.
    """
    kept = listings_dir / f"{digest_value(source.uri)}.json"
    try:
        objects = _list_named_object(source) or [
            found for uri in braceexpand(source.uri, escape=False) for found in _list(source, uri)
        ]
    except _ServiceError as error:
        if not kept.exists():
            raise
        log.warning("%s The last listing is used, which lacks any change since.", error)
        objects = [StoredObject(*found) for found in json.loads(kept.read_bytes())]
    except ValueError:
        raise ShardlineError(f"{source.uri} has an unclosed brace. Write a range as {{000..099}}.") from None
    if source.version and (other := next((found for found in objects if found.version != source.version), None)):
        problem = f"{other.uri} has the version {other.version}, but the config says {source.version}."
        raise ShardlineError(f"{problem} Restore that version, or if it has changed on purpose, update `version`.")
    atomic_write_text(kept, json.dumps(objects))
    return objects


def download_object(source: ObjectSource, target: Path) -> None:
    """Copies one object to `target`. Raises unless the object has the source's `version` throughout."""
    with atomic_file(target) as file:
        with _connect(source) as storage:
            with storage.open(source.uri, block_size=_BLOCK_BYTES) as stream:
                file.writelines(iter(lambda: stream.read(_BLOCK_BYTES), b""))
            storage.invalidate_cache()
            version = _get_version(storage.info(source.uri))
        if version != source.version:
            raise ShardlineError(f"{source.uri} has changed since the workflow started. Run the workflow again.")


def _list_named_object(source: ObjectSource) -> list[StoredObject]:
    """As with a local file, the name of an object that exists is not taken for a pattern."""
    if not has_wildcard(source.uri) and "{" not in source.uri:
        return []
    with _connect(source) as storage:
        info = storage.info(source.uri) if storage.isfile(source.uri) else None
    return [StoredObject(source.uri, _get_version(info), info["size"])] if info else []


def _list(source: ObjectSource, uri: str) -> list[StoredObject]:
    """As in a local folder, hidden names are skipped unless the source spells them out."""
    with _connect(source) as storage:
        matches = storage.glob(uri, detail=True)
        found = {name: info for name, info in matches.items() if info["type"] == "file"}
        for folder in matches.keys() - found.keys():
            found |= storage.find(folder, detail=True)
    spelled = set(uri.split("/"))
    shown = (name for name in sorted(found) if all(part in spelled or part[:1] not in "." for part in name.split("/")))
    objects = [StoredObject(f"{source.scheme}://{n}", _get_version(found[n]), found[n]["size"]) for n in shown]
    if not objects:
        raise ShardlineError(f"no object matches {uri}. Check the {'pattern' if has_wildcard(uri) else 'name'}.")
    return objects


def _get_version(info: dict[str, Any]) -> str:
    return next(str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key))


@contextmanager
def _connect(source: ObjectSource) -> Iterator[Any]:
    """Yields the service's file system, and turns its errors into a message that quotes nothing of the request."""
    try:
        options = _ANONYMOUS[source.scheme] if source.anonymous else {}
        yield fsspec.filesystem(source.scheme, skip_instance_cache=True, **options)
    except ImportError:
        raise ShardlineError(f"{missing_extra_message(*_EXTRAS[source.scheme])}, to read {source.uri}.") from None
    except FileNotFoundError:
        raise ShardlineError(f"there is no {source.uri}. Check the name, and that you may read it.") from None
    except Exception as error:  # the services' libraries share no base class
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        fix = "Check the network and your credentials. For public data, write `{uri: ..., anonymous: true}`."
        raise _ServiceError(f"{source.uri} could not be read ({type(error).__name__}). {fix}") from None
