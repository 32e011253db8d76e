"""Gets a split of a Hugging Face dataset, as one Parquet file."""

import logging
import sys
from pathlib import Path

import datasets
from huggingface_hub import HfApi

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, write_text
from workflow_lib.formats.sources import HubSplit

log = logging.getLogger(__name__)


def fetch_hub_split(source: HubSplit, target: Path, pin: Path) -> None:
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        commit = (
            pin.read_text().strip() if pin.exists() else HfApi().dataset_info(source.hub, revision=source.revision).sha
        )
        split = datasets.load_dataset(source.hub, source.config, split=source.split, revision=commit)
    except Exception as error:  # the hub and datasets share no base class
        raise ShardlineError(
            f"{source.public_url} could not be loaded: {' '.join(str(error).split())[:400]}\n"
            "Check `hub`, `config` and `split`. It needs the network, and HF_TOKEN if it is gated."
        ) from error
    write_text(pin, f"{commit}\n")
    with atomic_file(target) as file:
        split.to_parquet(file)
    log.info("Fetched %s at commit %.12s.", source.public_url, commit)
