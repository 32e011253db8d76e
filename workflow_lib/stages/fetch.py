"""The `fetch` stage: gets a raw file by its sha256 from the mirror or its URL, or an object, or a hub dataset.

The mirror is an optional local folder of files that were downloaded beforehand.
"""

import hashlib
import logging
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import requests
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, copy_file, list_visible_files, private_umask
from workflow_lib.sources.object_storage import download_object
from workflow_lib.sources.settings import HubSplit, ObjectSource, UrlSource
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.sources import FetchJob

TIMEOUT_SECONDS = 60
"""How long a download waits for a connection or for more bytes. It does not limit the whole download."""
MAX_ATTEMPTS = 3
"""How often a download is tried, if its connection fails or the server answers 429 or 5xx."""

log = logging.getLogger(__name__)


def fetch(job: FetchJob, context: JobContext) -> None:
    """Puts the job's file in `results/downloads/`. Raises if a download does not have the sha256 in the config."""
    target, download = context.layout.download_path(job.sha256), job.download
    target.parent.mkdir(parents=True, exist_ok=True)  # before the umask is set, since other datasets share the folder
    with private_umask(job.sensitive):
        if isinstance(download, HubSplit):
            from workflow_lib.sources.hub import fetch_from_hub  # `datasets` takes seconds to import

            fetch_from_hub(download, context.layout, job.whole_repository)
        elif isinstance(download, ObjectSource):
            log.info("Downloading %s.", download.uri)
            download_object(download, target)
        elif job.mirror and (mirrored := _find_in_mirror(job.mirror, download)):
            copy_file(mirrored, target)
            log.info("Took %s from the mirror: %s.", download.public_url, mirrored)
        else:
            log.info("Downloading %s%s.", download.public_url, ", which the mirror lacks" if job.mirror else "")
            _download(download, target)


def _find_in_mirror(mirror: Path, download: UrlSource) -> Path | None:
    """Returns the mirror's file that has the download's sha256. Files with a likely name are hashed first."""
    if not mirror.is_dir():
        raise ShardlineError(f"mirror: there is no folder {mirror}. Correct the path, or remove the key.")
    likely = (download.sha256, Path(urlsplit(download.url).path).name)
    files = sorted(list_visible_files(mirror), key=lambda path: path.name not in likely)
    return next((path for path in files if digest_file(path) == download.sha256), None)


def _download(download: UrlSource, target: Path) -> None:
    with atomic_file(target) as file:
        try:
            digest = _stream(download.url, file)
        except requests.RequestException as error:  # its text would repeat the URL, with any token in it
            reply = error.response
            reason = type(error).__name__ if reply is None else f"HTTP {reply.status_code} {reply.reason}"
            fix = "Check the URL and the network, or put the file in a folder and name that folder as `mirror`."
            raise ShardlineError(f"{download.public_url} could not be downloaded ({reason}). {fix}") from None
        if digest != download.sha256:
            problem = f"{download.public_url} has the sha256 {digest}, but the config says {download.sha256}."
            raise ShardlineError(f"{problem} Check the URL; if the file has changed on purpose, update `sha256`.")


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.RequestException) and error.response is not None:
        return error.response.status_code >= 500 or error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
    return isinstance(error, requests.RequestException)


@retry(
    retry=retry_if_exception(_is_transient),
    stop=stop_after_attempt(MAX_ATTEMPTS),
    wait=wait_exponential(),
    reraise=True,
)
def _stream(url: str, file: BinaryIO) -> str:
    """Downloads `url` into `file`, replacing what an earlier attempt wrote, and returns the sha256."""
    digest = hashlib.sha256()
    file.truncate(file.seek(0))
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        for chunk in response.iter_content(1 << 20):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()
