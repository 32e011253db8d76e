"""Gets a raw file by its sha256: from the mirror if it is there, else from its URL."""

import hashlib
import logging
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import requests
from requests import RequestException
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, copy_file, list_visible_files, private_umask
from workflow_lib.sources.settings import HubSplit, UrlSource
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.sources import FetchJob

TIMEOUT_SECONDS = 60
MAX_ATTEMPTS = 3

log = logging.getLogger(__name__)


def fetch(job: FetchJob, context: JobContext) -> None:
    context.layout.download_path(job.sha256).parent.mkdir(
        parents=True, exist_ok=True
    )  # other datasets share the folder
    with private_umask(job.sensitive):
        _fetch(job, context)


def _fetch(job: FetchJob, context: JobContext) -> None:
    target, download = context.layout.download_path(job.sha256), job.download
    if isinstance(download, HubSplit):
        from workflow_lib.sources.hub import fetch_from_hub  # `datasets` takes seconds to import

        fetch_from_hub(download, context.layout, job.whole_repository)
        return
    if job.mirror and (found := _find_in_mirror(job.mirror, download)):
        copy_file(found, target)
        log.info("Took %s from the mirror: %s.", download.public_url, found)
        return
    log.info("Downloading %s%s.", download.public_url, ", which the mirror lacks" if job.mirror else "")
    with atomic_file(target) as file:
        if (digest := _download(download, file)) != job.sha256:
            raise ShardlineError(
                f"{download.public_url} has the sha256 {digest}, but the config says {job.sha256}. "
                "Check the URL; if the file has changed on purpose, update `sha256`."
            )


def _find_in_mirror(mirror: Path, download: UrlSource) -> Path | None:
    if not mirror.is_dir():
        raise ShardlineError(f"mirror: there is no folder {mirror}. Correct the path, or remove the key.")
    likely = (download.sha256, Path(urlsplit(download.url).path).name)
    files = sorted(list_visible_files(mirror), key=lambda path: path.name not in likely)
    return next((path for path in files if digest_file(path) == download.sha256), None)


def _download(download: UrlSource, file: BinaryIO) -> str:
    """Downloads into `file`, and returns the sha256 of what arrived."""
    try:
        return _stream(download.url, file)
    except RequestException as error:  # its text would repeat the URL, with any token in it
        reply = error.response
        reason = type(error).__name__ if reply is None else f"HTTP {reply.status_code} {reply.reason}"
    raise ShardlineError(
        f"{download.public_url} could not be downloaded ({reason}). Check the URL and the network, "
        "or put the file in a folder and name that folder as `mirror`."
    )


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, requests.RequestException) and (
        error.response is None or error.response.status_code >= 500
    )


@retry(
    retry=retry_if_exception(_is_transient),
    stop=stop_after_attempt(MAX_ATTEMPTS),
    wait=wait_exponential(),
    reraise=True,
)
def _stream(url: str, file: BinaryIO) -> str:
    digest = hashlib.sha256()
    file.truncate(file.seek(0))
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        for chunk in response.iter_content(1 << 20):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()
