"""Downloads a dataset from the Hugging Face hub."""

import json
import logging
import sys
from pathlib import Path

import datasets
from datasets.table import embed_table_storage
from huggingface_hub import HfApi, snapshot_download

from workflow_lib.core.digests import digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, atomic_folder, atomic_write_text, hardlink_or_copy, iter_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.sources.settings import HubSplit

log = logging.getLogger(__name__)


def fetch_from_hub(source: HubSplit, layout: ResultsLayout, whole_repository: bool) -> None:
    """Saves a split as one Parquet file, or with `whole_repository` saves the repository's files and their digests.

    The commit of the first fetch is recorded, and later fetches use the same commit.
    The files go where `layout` keeps downloads. A repository's `videos/` folder is left out.
    """
    target, pin = layout.download_path(source.sha256), layout.download_commit_file(source.sha256)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        pinned = pin.read_text().strip() if pin.exists() else None
        commit = pinned or HfApi().dataset_info(source.hub, revision=source.revision).sha
        if whole_repository:
            repo = Path(snapshot_download(source.hub, repo_type="dataset", revision=commit, ignore_patterns="videos/*"))
        else:
            split = _embed_images(datasets.load_dataset(source.hub, source.config, split=source.split, revision=commit))
    except Exception as error:  # the hub and datasets share no base class
        reason = " ".join(str(error).split())[:400]
        hint = "Check `hub`, `config` and `split`. The download needs the network, and HF_TOKEN for a gated dataset."
        raise ShardlineError(f"{source.public_url} could not be loaded: {reason}\n{hint}") from error
    atomic_write_text(pin, f"{commit}\n")
    if whole_repository:
        with atomic_folder(layout.download_dir(source.sha256)) as folder:
            for path in iter_visible_files(repo):
                hardlink_or_copy(path, folder / path.relative_to(repo))
            digests = digest_folder(folder)
        atomic_write_text(target, json.dumps(digests, indent=1))
    else:
        with atomic_file(target) as file:
            split.to_parquet(file)
    log.info("Fetched %s at commit %.12s.", source.public_url, commit)


def _embed_images(split: datasets.Dataset) -> datasets.Dataset:
    """Puts the images' bytes into the table, which otherwise holds only their paths in the local cache."""
    if '"Image"' not in json.dumps(split.features.to_dict()):
        return split
    return split.with_format("arrow").map(embed_table_storage, batched=True, batch_size=100).with_format(None)
