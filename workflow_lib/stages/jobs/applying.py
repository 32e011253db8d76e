"""Jobs that run a trained model over the datasets of `data.apply_to`.

In each job, `stage` names its Snakemake rule and the function that does the work, and `module` names the module of
`workflow_lib.stages` that has that function. A part is one parallel job's share of a split.

A change to one of a job's `inputs` reruns the job. So does the loss of one of its `undeclared_outputs`. Only the owner
may read its `private_paths`.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import VersionedModel
from workflow_lib.stages.jobs.base import Job, no_rerun_field
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.inference import InferenceJob
from workflow_lib.stages.jobs.mixture import DataMixture


class AppliedFiles(VersionedModel):
    """Lists Parquet files of a model's answers, in the order of their records."""

    files: list[str]
    records: int
    counts: Counter[str]
    """How often a text had to be split, cut or altered to fit the model, by a description of each."""


def _is_sensitive(snapshot: ConfigSnapshot, run: str, dataset: str) -> bool:
    return snapshot.config.datasets[dataset].sensitive or bool(snapshot.config.sensitive_datasets(run))


class ApplyPartJob(InferenceJob):
    """Answers the records of one part of a split."""

    stage = "apply_part"
    module = "apply_part"

    part: int
    keeps_ids: bool
    """Whether the records' document ids are from the raw files."""
    sensitive: bool
    train_splits: list[DatasetSplit] = no_rerun_field()

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str, dataset: str, split: str, part: str) -> Self:
        """Builds the job for one run and one part of a split."""
        return cls(
            **cls._get_shared_fields(snapshot, run, dataset, split),
            part=int(part),
            sensitive=_is_sensitive(snapshot, run, dataset),
            keeps_ids=not snapshot.config.datasets[dataset].makes_up_ids,
            train_splits=DataMixture.for_run(snapshot, run).splits,
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the model, the metrics, with which its calibration is written, and the part's converted pieces."""
        run = layout.run(self.run)
        return [run.model, run.metrics, layout.converted_part(self.split.dataset, self.split.name, self.part)]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the dataset's validation marker, so that bad data asks for no GPU."""
        return [layout.validation_marker(self.split.dataset)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the list of the part's Parquet files."""
        return [layout.run(self.run).applied_part(self.split.dataset, self.split.name, self.part)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns those files."""
        (output,) = self.outputs(layout)
        return map(output.with_name, AppliedFiles.read(output).files)

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """Returns the folder of all the run's answers, if this dataset or one that the model has seen is sensitive."""
        return [layout.run(self.run).applied_dir] if self.sensitive else []


class ApplyJob(Job):
    """Joins the answers of all parts of a dataset into one folder."""

    stage = "apply"
    module = "apply"

    run: str
    dataset: str
    splits: list[DatasetSplit]
    sensitive: bool = no_rerun_field()

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str, dataset: str) -> Self:
        """Builds the job for all of the dataset's splits."""
        names = snapshot.config.datasets[dataset].sources
        splits = [DatasetSplit.from_snapshot(snapshot, dataset, split) for split in names]
        return cls(run=run, dataset=dataset, splits=splits, sensitive=_is_sensitive(snapshot, run, dataset))

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns each part's list of files."""
        return [layout.run(self.run).applied_part(*key) for split in self.splits for key in split.part_keys()]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the list of the folder's files."""
        return [layout.run(self.run).applied_manifest(self.dataset)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns those files."""
        folder = layout.run(self.run).applied(self.dataset)
        return map(folder.joinpath, AppliedFiles.read(*self.outputs(layout)).files)

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """Returns the folder of all the run's answers, if this dataset or one that the model has seen is sensitive."""
        return [layout.run(self.run).applied_dir] if self.sensitive else []
