"""Where everything lives under `results/`. Rules pass wildcards where stages pass names."""

import re
from dataclasses import dataclass
from pathlib import Path

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import list_dir


@dataclass(frozen=True)
class ResultsLayout:
    root: Path
    separate_store: Path | None = None

    @classmethod
    def from_settings(cls, results: str, store: str | None) -> "ResultsLayout":
        return cls(Path(results), Path(store).expanduser() if store else None)

    @property
    def store_root(self) -> Path:
        return self.separate_store or self.root / "store"

    def absolute(self) -> "ResultsLayout":
        return ResultsLayout(self.root.absolute(), self.separate_store and self.separate_store.absolute())

    def to_portable_name(self, path: Path) -> str:
        """Returns a name for a file of the results or the store, which stays the same when either folder moves."""
        if path.is_relative_to(self.store_root):
            return str("store" / path.relative_to(self.store_root))
        return str(path.relative_to(self.root))

    def from_portable_name(self, name: str) -> Path:
        """The reverse of `name_of`."""
        return self.store_root / name.removeprefix("store/") if name.startswith("store/") else self.root / name

    def download_path(self, sha256: str) -> Path:
        return self.root / "downloads" / sha256

    def download_dir(self, sha256: str) -> Path:
        """For a hub dataset that is fetched as its files. The download itself then lists their digests."""
        return self.root / "downloads" / f"{sha256}.files"

    def download_commit_file(self, sha256: str) -> Path:
        return self.root / "downloads" / f"{sha256}.commit"

    def weights_metadata(self, source: str) -> Path:
        return self.root / "models" / source / "weights" / "receipt.json"

    def tokenizer_metadata(self, source: str) -> Path:
        return self.root / "models" / source / "tokenizer" / "receipt.json"

    def model_commit_file(self, source: str) -> Path:
        return self.root / "models" / source / "commit"

    def shards_dir(self, dataset: str, split: str) -> Path:
        return self.dataset_dir(dataset) / split

    def manifest(self, dataset: str, split: str) -> Path:
        return self.shards_dir(dataset, split) / "manifest.json"

    def converted_part(self, dataset: str, split: str, part: int | str) -> Path:
        return self.shards_dir(dataset, split) / "parts" / f"{part}.converted.json"

    def rejects_file(self, dataset: str, split: str, part: int) -> Path:
        return self.shards_dir(dataset, split) / "parts" / f"{part}.rejects.jsonl"

    def validated_part(self, dataset: str, split: str, part: int | str) -> Path:
        return self.shards_dir(dataset, split) / "parts" / f"{part}.validated.json"

    def dedup_hashes(self, dataset: str, split: str, part: int | str) -> Path:
        return self.shards_dir(dataset, split) / "parts" / f"{part}.fingerprints.npy"

    def validation_report(self, dataset: str) -> Path:
        return self.dataset_dir(dataset) / "validation.json"

    def sensitive_findings(self, dataset: str) -> Path:
        return self.dataset_dir(dataset) / "sensitive-findings.json"

    def dataset_dir(self, dataset: str) -> Path:
        return self.root / "datasets" / dataset

    def dropped_records(self, dataset: str) -> Path:
        return self.dataset_dir(dataset) / "dropped.npy"

    def validation_marker(self, dataset: str) -> Path:
        return self.dataset_dir(dataset) / ".valid"

    def token_cache_dir(self, dataset: str, encoding: str, split: str) -> Path:
        return self.root / "tokens" / dataset / encoding / split

    def encoded_part(self, dataset: str, encoding: str, split: str, part: int | str) -> Path:
        return self.token_cache_dir(dataset, encoding, split) / f"{part}.encoded.json"

    def store_dir(self, identity: str) -> Path:
        return self.store_root / identity

    def list_store_dirs(self) -> list[Path]:
        """Only what is named as an identity: a separate root may hold other things."""
        return list_dir(self.store_root, lambda name: bool(re.fullmatch("[0-9a-f]{16}", name)))

    @property
    def current_trainings_dir(self) -> Path:
        """Where the store is separate, they lie in it, and so outlive a purge of the results."""
        if self.separate_store:
            return self.separate_store / ".current" / digest_value(str(self.root.resolve()))[:16]
        return self.root / ".current"

    def run(self, name: str) -> "RunLayout":
        return RunLayout(self.root / "runs" / name)

    def log(self, *names: str) -> Path:
        return self.root.joinpath("logs", *names[:-1], f"{names[-1]}.log")

    def benchmark(self, *names: str) -> Path:
        return self.root.joinpath("benchmarks", *names[:-1], f"{names[-1]}.tsv")

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    def comparison_table(self, suffix: str) -> Path:
        return self.root / f"comparison.{suffix}"


class RunLayout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.lengths = root / "lengths.json"
        self.lengths_plot = root / "lengths.svg"
        self.run_inputs = root / "basis.json"
        self.plan = root / "plan.json"
        self.staging_manifest = root / "staging.json"
        self.model_check_marker = root / ".model-fits"
        self.trial_report = root / "trial.json"
        self.step_log = root / "steps.jsonl"
        self.validation_log = root / "validation.jsonl"
        self.tensorboard = root / "tensorboard"
        self.model = root / "model"
        self.predictions_dir = root / "predictions"
        self.metrics = root / "metrics.json"
        self.analysis = root / "analysis.json"
        self.report = root / "report.html"

    def predictions(self, dataset: str, split: str) -> Path:
        return self.predictions_dir / f"{dataset}.{split}.jsonl"
