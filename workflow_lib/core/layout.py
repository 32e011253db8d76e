"""Where everything lives under `results/`. Rules pass wildcards where stages pass names."""

import re
from dataclasses import dataclass
from pathlib import Path

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import children


@dataclass(frozen=True)
class Layout:
    root: Path
    separate_store: Path | None = None

    @classmethod
    def of(cls, results: str, store: str | None) -> "Layout":
        return cls(Path(results), Path(store).expanduser() if store else None)

    @property
    def store_root(self) -> Path:
        return self.separate_store or self.root / "store"

    def absolute(self) -> "Layout":
        return Layout(self.root.absolute(), self.separate_store and self.separate_store.absolute())

    def name_of(self, path: Path) -> str:
        """Returns a name for a file of the results or the store, which stays the same when either folder moves."""
        if path.is_relative_to(self.store_root):
            return str("store" / path.relative_to(self.store_root))
        return str(path.relative_to(self.root))

    def path_of(self, name: str) -> Path:
        """The reverse of `name_of`."""
        return self.store_root / name.removeprefix("store/") if name.startswith("store/") else self.root / name

    def download(self, sha256: str) -> Path:
        return self.root / "downloads" / sha256

    def downloaded_folder(self, sha256: str) -> Path:
        """For a hub dataset that is fetched as its files. The download itself then lists their digests."""
        return self.root / "downloads" / f"{sha256}.files"

    def download_pin(self, sha256: str) -> Path:
        return self.root / "downloads" / f"{sha256}.commit"

    def weights(self, source: str) -> Path:
        return self.root / "models" / source / "weights" / "receipt.json"

    def tokenizer(self, source: str) -> Path:
        return self.root / "models" / source / "tokenizer" / "receipt.json"

    def pin(self, source: str) -> Path:
        return self.root / "models" / source / "commit"

    def shards(self, dataset: str, split: str) -> Path:
        return self.dataset(dataset) / split

    def manifest(self, dataset: str, split: str) -> Path:
        return self.shards(dataset, split) / "manifest.json"

    def converted_part(self, dataset: str, split: str, part: int | str) -> Path:
        return self.shards(dataset, split) / "parts" / f"{part}.converted.json"

    def rejected_part(self, dataset: str, split: str, part: int) -> Path:
        return self.shards(dataset, split) / "parts" / f"{part}.rejects.jsonl"

    def validated_part(self, dataset: str, split: str, part: int | str) -> Path:
        return self.shards(dataset, split) / "parts" / f"{part}.validated.json"

    def fingerprints(self, dataset: str, split: str, part: int | str) -> Path:
        return self.shards(dataset, split) / "parts" / f"{part}.fingerprints.npy"

    def validation(self, dataset: str) -> Path:
        return self.dataset(dataset) / "validation.json"

    def private_validation(self, dataset: str) -> Path:
        return self.dataset(dataset) / "sensitive-findings.json"

    def dataset(self, dataset: str) -> Path:
        return self.root / "datasets" / dataset

    def dropped(self, dataset: str) -> Path:
        return self.dataset(dataset) / "dropped.npy"

    def validation_stamp(self, dataset: str) -> Path:
        return self.dataset(dataset) / ".valid"

    def tokens(self, dataset: str, encoding: str, split: str) -> Path:
        return self.root / "tokens" / dataset / encoding / split

    def encoded_part(self, dataset: str, encoding: str, split: str, part: int | str) -> Path:
        return self.tokens(dataset, encoding, split) / f"{part}.encoded.json"

    def store(self, identity: str) -> Path:
        return self.store_root / identity

    def stores(self) -> list[Path]:
        """Only what is named as an identity: a separate root may hold other things."""
        return children(self.store_root, lambda name: bool(re.fullmatch("[0-9a-f]{16}", name)))

    @property
    def current_trainings(self) -> Path:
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

    def table(self, suffix: str) -> Path:
        return self.root / f"comparison.{suffix}"


class RunLayout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.lengths = root / "lengths.json"
        self.lengths_plot = root / "lengths.svg"
        self.basis = root / "basis.json"
        self.plan = root / "plan.json"
        self.staging = root / "staging.json"
        self.model_check = root / ".model-fits"
        self.trial = root / "trial.json"
        self.steps = root / "steps.jsonl"
        self.validations = root / "validation.jsonl"
        self.tensorboard = root / "tensorboard"
        self.model = root / "model"
        self.predictions_folder = root / "predictions"
        self.metrics = root / "metrics.json"
        self.analysis = root / "analysis.json"
        self.report = root / "report.html"

    def predictions(self, dataset: str, split: str) -> Path:
        return self.predictions_folder / f"{dataset}.{split}.jsonl"
