"""Defines the path of every file under `results/`. Where stages pass names, rules pass wildcards such as "{run}".

A run is an entry of the config's `runs`. A training is the work that a run's settings and data determine, and its
identity is their digest. The store keeps one folder for each training, so that equal work is never repeated. Shards are
the tar files that a split is converted into, and a part is the share of a split that one job handles. A `source` is the
folder name of a model or tokenizer, and a `sha256` is the digest that names a download.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import list_dir


@dataclass(frozen=True)
class ResultsLayout:
    """Builds the paths in one results folder and in its store, which holds each training's checkpoints."""

    root: Path
    """The config's `results` folder."""
    separate_store: Path | None = None
    """The config's `store`, if the store is not inside `root`."""

    @classmethod
    def from_settings(cls, results: str, store: str | None) -> "ResultsLayout":
        """Returns the layout for the config's `results` and `store` settings."""
        return cls(Path(results), Path(store).expanduser() if store else None)

    @property
    def store_root(self) -> Path:
        """Returns the folder that has one subfolder for each training."""
        return self.separate_store or self.root / "store"

    def absolute(self) -> "ResultsLayout":
        """Returns the same layout with absolute paths."""
        return ResultsLayout(self.root.absolute(), self.separate_store and self.separate_store.absolute())

    def to_portable_name(self, path: Path) -> str:
        """Returns a name for a file of the results or the store, which stays the same when either folder moves."""
        if path.is_relative_to(self.store_root):
            return str("store" / path.relative_to(self.store_root))
        return str(path.relative_to(self.root))

    def from_portable_name(self, name: str) -> Path:
        """Returns the path that `to_portable_name` gave this name to."""
        return self.store_root / name.removeprefix("store/") if name.startswith("store/") else self.root / name

    def download_path(self, sha256: str) -> Path:
        """Returns the file of a download: the bytes of a URL, or a hub split as Parquet. See also `download_dir`.

        `sha256` is the digest of a URL's content, or of the settings that name a hub split.
        """
        return self.root / "downloads" / sha256

    def download_dir(self, sha256: str) -> Path:
        """Returns the folder for a hub dataset that is fetched as files. `download_path` then lists their digests."""
        return self.root / "downloads" / f"{sha256}.files"

    def download_commit_file(self, sha256: str) -> Path:
        """Returns the file that pins a hub dataset to the commit that was first fetched."""
        return self.root / "downloads" / f"{sha256}.commit"

    def weights_metadata(self, source: str) -> Path:
        """Returns the file that describes a model's fetched weights, and lies in their folder."""
        return self.root / "models" / source / "weights" / "receipt.json"

    def tokenizer_metadata(self, source: str) -> Path:
        """Returns the file that describes a fetched tokenizer, and lies in its folder."""
        return self.root / "models" / source / "tokenizer" / "receipt.json"

    def model_commit_file(self, source: str) -> Path:
        """Returns the file that pins a hub model to the commit that was first fetched."""
        return self.root / "models" / source / "commit"

    def shards_dir(self, dataset: str, split: str) -> Path:
        """Returns the folder of a split's shards and their manifest."""
        return self.dataset_dir(dataset) / split

    def manifest(self, dataset: str, split: str) -> Path:
        """Returns the file that lists a split's shards."""
        return self.shards_dir(dataset, split) / "manifest.json"

    def converted_part(self, dataset: str, split: str, part: int | str) -> Path:
        """Returns the file that lists the pieces that `convert` has converted for one part of a split."""
        return self.shards_dir(dataset, split) / "parts" / f"{part}.converted.json"

    def validated_part(self, dataset: str, split: str, part: int | str) -> Path:
        """Returns the validation report for one part of a split."""
        return self.shards_dir(dataset, split) / "parts" / f"{part}.validated.json"

    def near_copies(self, dataset: str) -> Path:
        """Returns the table of all the pairs of near copies in a dataset that sets `similarity`."""
        return self.dataset_dir(dataset) / "near_copies.parquet"

    def validation_report(self, dataset: str) -> Path:
        """Returns the file with the errors, warnings and counts from checking a dataset's records."""
        return self.dataset_dir(dataset) / "validation.json"

    def sensitive_findings(self, dataset: str) -> Path:
        """Returns the private file for a sensitive dataset's full findings, which may quote its text."""
        return self.dataset_dir(dataset) / "sensitive-findings.json"

    def dataset_dir(self, dataset: str) -> Path:
        """Returns the folder of a dataset's validation files, which has a subfolder of shards for each split."""
        return self.root / "datasets" / dataset

    def dropped_records(self, dataset: str) -> Path:
        """Returns the file that lists the training records that are dropped as duplicates or leaks."""
        return self.dataset_dir(dataset) / "dropped.npy"

    def validation_marker(self, dataset: str) -> Path:
        """Returns the file that exists once a dataset has passed validation."""
        return self.dataset_dir(dataset) / ".valid"

    def token_cache_dir(self, dataset: str, encoding: str, split: str) -> Path:
        """Returns the folder of a split's tokens. `encoding` names the tokenizer and the settings that made them."""
        return self.root / "tokens" / dataset / encoding / split

    def encoded_part(self, dataset: str, encoding: str, split: str, part: int | str) -> Path:
        """Returns the JSON manifest of the token files that `encode` wrote for one part of a split."""
        return self.token_cache_dir(dataset, encoding, split) / f"{part}.encoded.json"

    def merged_tokens(self, dataset: str, encoding: str, split: str) -> Path:
        """Returns the JSON manifest of all the token files of a split that has several parts."""
        return self.token_cache_dir(dataset, encoding, split) / "all.encoded.json"

    def store_dir(self, identity: str) -> Path:
        """Returns one training's folder. `identity` is the digest of all that determines the training's result."""
        return self.store_root / identity

    def list_store_dirs(self) -> list[Path]:
        """Lists the trainings' folders. Other entries are skipped, since a separate store may hold the user's files."""
        return list_dir(self.store_root, lambda name: bool(re.fullmatch("[0-9a-f]{16}", name)))

    @property
    def current_trainings_dir(self) -> Path:
        """Returns the folder that records which training each config's runs now use.

        With a separate store the records lie in that store, and so outlive a purge of the results.
        """
        if self.separate_store:
            return self.separate_store / ".current" / digest_value(str(self.root.resolve()))[:16]
        return self.root / ".current"

    @property
    def tracking_dir(self) -> Path:
        """Returns the folder of the trackers' own files, and of the records of what they have been sent."""
        return self.root / "tracking"

    def run(self, name: str) -> "RunLayout":
        """Returns the paths of one run's files."""
        return RunLayout(self.root / "runs" / name)

    def log(self, *names: str) -> Path:
        """Returns a job's log file, given the rule's name and the job's wildcards."""
        return self.root.joinpath("logs", *names[:-1], f"{names[-1]}.log")

    def benchmark(self, *names: str) -> Path:
        """Returns a job's Snakemake benchmark file, given the rule's name and the job's wildcards."""
        return self.root.joinpath("benchmarks", *names[:-1], f"{names[-1]}.tsv")

    @property
    def report(self) -> Path:
        """Returns the HTML page that compares all runs."""
        return self.root / "report.html"

    def comparison_table(self, suffix: str) -> Path:
        """Returns the table that compares all runs. `suffix` is `csv` or `tex`."""
        return self.root / f"comparison.{suffix}"

    @property
    def breakdown_table(self) -> Path:
        """Returns the CSV file of all runs' scores by entity type or label."""
        return self.root / "comparison_by_type.csv"

    def baseline_metrics(self, name: str) -> Path:
        """Returns another system's scores, by dataset and split."""
        return self.root / "baselines" / name / "metrics.json"

    def baseline_scorecard(self, name: str) -> Path:
        """Returns the sums that paired tests against another system need, with the digests of its files."""
        return self.baseline_metrics(name).with_name("scores.json")


class RunLayout:
    """Holds the paths of the files in one run's folder, `results/runs/NAME`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lengths = root / "lengths.json"
        """The analysis of the samples' lengths in tokens, which `lengths_plot` draws."""
        self.lengths_plot = root / "lengths.svg"
        self.run_inputs = root / "basis.json"
        """What the run's last report, or else its plan, was made from. With it, `status` explains a rerun."""
        self.plan = root / "plan.json"
        """The output of `plan`, which names the run's training. The order of the samples is in the store."""
        self.staging_manifest = root / "staging.json"
        """The list of the pieces of tokenized data that are copied to each node's own disk for training."""
        self.model_check_marker = root / ".model-fits"
        """Exists once the run's settings are known to fit the model, and holds the memory that its jobs need."""
        self.trial_report = root / "trial.json"
        """The times and memory that `shardline trial` measured in a short rehearsal of the training."""
        self.profile_report = root / "profile.json"
        """The same from `shardline trial --profile`, with where a step's time goes."""
        self.trace = root / "trace.json.gz"
        """That step's trace from torch's profiler, which Perfetto opens."""
        self.step_log = root / "steps.jsonl"
        """A line for each training step, with its loss and learning rate."""
        self.validation_log = root / "validation.jsonl"
        """A line of held-out scores for each validation during training."""
        self.tensorboard = root / "tensorboard"
        self.model = root / "model"
        """The folder of the exported final model."""
        self.predictions_dir = root / "predictions"
        self.metrics = root / "metrics.json"
        """The final model's scores, by dataset and split."""
        self.analysis = root / "analysis.json"
        """The analysis of the final model's errors, by dataset and split."""
        self.label_issues = root / "label_issues.csv"
        """With `data.folds`, the training labels that are most likely to be wrong."""
        self.calibration = root / "calibration.json"
        """How the model's confidences are calibrated, if its task has any and its validation split suffices."""
        self.report = root / "report.html"
        self.applied_dir = root / "applied"
        """The model's answers to the datasets of `data.apply_to`."""
        self.applied_parts_dir = self.applied_dir / ".parts"

    def applied(self, dataset: str) -> Path:
        """Returns the folder of the Parquet files with the model's answers to a dataset."""
        return self.applied_dir / dataset

    def applied_manifest(self, dataset: str) -> Path:
        """Returns the list of those files, which is outside their folder so that the folder opens as one table."""
        return self.applied_dir / ".lists" / f"{dataset}.json"

    def applied_part(self, dataset: str, split: str, part: int | str) -> Path:
        """Returns the list of one part's Parquet files, which lie beside it under the digests of their inputs."""
        return self.applied_parts_dir / dataset / split / f"{part}.json"

    def predictions(self, dataset: str, split: str) -> Path:
        """Returns the file of the run's predictions for one split."""
        return self.predictions_dir / f"{dataset}.{split}.jsonl"
