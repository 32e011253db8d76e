"""Builds a run's model on the meta device, from its config files alone, and checks the run's settings against it.

Results go under the report's categories: `linkage` for whether the model's type is known, `assets` for its files,
`parallelism` for the module patterns and parallel sizes, and `memory` for the rehearsal of a step.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.checks.memory import MemoryChecker, MemoryLimits
from workflow_lib.checks.modules import check_modules, problem_from_message
from workflow_lib.checks.packing import check_packing_support
from workflow_lib.checks.report import CheckReport
from workflow_lib.checks.workloads import SyntheticWorkload
from workflow_lib.config.problems import CheckGate, ConfigProblem
from workflow_lib.config.schema import Config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import copy_file
from workflow_lib.models import fetching
from workflow_lib.models.files import find_incompatible_settings
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packable import explain_unpackable
from workflow_lib.models.settings import ModelSource, TokenizerMetadata, WeightsMetadata
from workflow_lib.tasks.base import HeadNeedsDataError
from workflow_lib.training.builders import ModelBuilder
from workflow_lib.training.export import ModelExporter


class ModelChecker:
    """Runs the checks that need a model. It fetches configs and tokenizers, never weights, to a temporary folder."""

    def __init__(self, config: Config, report: CheckReport) -> None:
        self._config, self._report = config, report
        self._scratch = TemporaryDirectory(prefix="shardline-check-")
        self._root = Path(self._scratch.name)

    def check(self, run_name: str) -> None:
        """Checks one run's model files, module patterns, packing and memory, and adds the results to the report."""
        config, run, report, key = self._config, self._config.runs[run_name], self._report, "name"
        try:
            folder, weights = self._fetch_model_config(run_name)
            key = "tokenizer" if run.model.tokenizer else key
            tokenizer = self._fetch_tokenizer(run_name)
        except ShardlineError as error:
            if isinstance(error.__cause__, LocalEntryNotFoundError | OfflineModeIsEnabled):
                self._mark_skipped(run_name, "the hub cannot be reached, so its model was not looked at", "assets")
            else:
                gate: CheckGate = "linkage" if isinstance(error, fetching.UnknownModelType) else "assets"
                message = " ".join(str(error).split())
                report.problems.append(ConfigProblem(gate, ("runs", run_name, "model", key), message))
                self._mark_skipped(run_name, "its model must be fixed first")
            return
        incompatible = dict(find_incompatible_settings(run.model, weights, tokenizer, run.batching.cutoff_len))
        for key, why in incompatible.items():
            report.problems.append(ConfigProblem("assets", ("runs", run_name, *key.split(".")), why))
        report.evidence["linkage"].append(f"{run_name}: the model type is `{weights.config.get('model_type')}`")
        report.evidence["assets"].append(f"{run_name}: found {weights}, with {tokenizer.vocabulary:,} tokens")
        lineage = [config.runs[name].model for name in config.run_lineage(run_name)]
        overrides = {key: value for base in lineage for key, value in base.overrides.items() if key in weights.config}
        hf_config = weights.config | overrides
        unpackable_reason = explain_unpackable(hf_config, run.batching.cutoff_len)
        check_packing_support(run_name, run, unpackable_reason, report)
        random_init = not all(base.pretrained for base in lineage)
        loader = ModelLoader(folder, overrides, tokenizer=tokenizer, random_init=random_init, config_only=True)
        try:
            head = run.task.stand_in_head(hf_config, tokenizer)
            model = run.task.learner(head).build_model(loader).net
        except HeadNeedsDataError:
            self._mark_skipped(run_name, "its task builds no model without data")
        except Exception as error:  # a model's constructor can raise anything
            why = f"model.overrides: the model cannot be built ({error}). Correct them."
            why = str(error) if isinstance(error, ShardlineError) else why
            report.problems.append(problem_from_message("assets", run_name, why, "task"))
            self._mark_skipped(run_name, "its model could not be built")
        else:
            num_errors = len(report.errors)
            check_modules(run_name, run, model, hf_config, head, tokenizer, report)
            if incompatible or len(report.errors) > num_errors:
                report.skipped["memory"].append(
                    f"{run_name}: the settings that do not fit its model must be fixed first"
                )
                return
            run = run.model_copy(update={"batching": run.batching.without_packing()}) if unpackable_reason else run
            workload = SyntheticWorkload(ModelBuilder(loader, run.task, head, run.training), run.batching.cutoff_len)
            run = run.model_copy(update={"resources": run.resources.with_defaults(config.cluster.gpu_jobs)})
            limits = MemoryLimits.for_cluster(run, config.cluster)
            MemoryChecker(run_name, run, workload, limits, report).check(run.training.has_training_steps)

    def _mark_skipped(self, run_name: str, reason: str, *other_categories: CheckGate) -> None:
        for category in ("parallelism", "memory", *other_categories):
            self._report.skipped[category].append(f"{run_name}: {reason}")

    def _fetch_model_config(self, run_name: str) -> tuple[Path, WeightsMetadata]:
        """Returns the folder and metadata of the base model of the lineage's first run, which has this run's shape."""
        lineage = self._config.run_lineage(run_name)
        source = self._config.weights_source(lineage[0])
        vision = next(filter(None, (self._config.runs[name].task.vision_source for name in reversed(lineage))), None)
        is_pinned = vision == source.vision and not source.is_folder and not (vision and vision.is_folder)
        if is_pinned and (fetched := self._config.layout.weights_metadata(source.slug)).exists():
            return fetched.parent, WeightsMetadata.read(fetched)
        for model in filter(None, [source, vision]):
            if model.is_folder and model.pretrained and not model.is_checkpoint:
                fetching.find_weight_files(model.name, Path(model.name))
        source = _config_only_source(source).model_copy(update={"vision": vision and _config_only_source(vision)})
        folder, exported = self._root / source.slug, None
        if source.is_checkpoint:
            (exported := self._root / f"{source.slug}.export").mkdir(exist_ok=True)
            ModelExporter.for_checkpoint(Path(source.name)).write_configs(exported)
        return folder, fetching.fetch_weights(source, folder, self._copy_commit_file, exported)

    def _fetch_tokenizer(self, run_name: str) -> TokenizerMetadata:
        source = self._config.tokenizer_source(run_name)
        if not source.is_folder and (fetched := self._config.layout.tokenizer_metadata(source.slug)).exists():
            return TokenizerMetadata.read(fetched)
        commit_file = self._copy_commit_file(source.revision_slug)
        return fetching.fetch_tokenizer(source, self._root / "tokenizer", commit_file, setup_chat_template)

    def _copy_commit_file(self, revision_slug: str) -> Path:
        """Returns a temporary copy of the file that pins a hub revision to a commit, so that a check pins nothing."""
        copy = self._root / f"{revision_slug}.commit"
        if (original := self._config.layout.model_commit_file(revision_slug)).exists():
            copy_file(original, copy)
        return copy


def _config_only_source(source: ModelSource) -> ModelSource:
    return source.model_copy(update={"pretrained": False})
