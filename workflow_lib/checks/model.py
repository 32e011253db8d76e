"""Builds a run's model on the meta device, from its config files alone, and holds the run's settings against it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.checks.memory import ModelSize, check_memory
from workflow_lib.checks.modules import check_modules, problem_from_message
from workflow_lib.checks.packing import check_packing_support
from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import CheckGate, ConfigProblem
from workflow_lib.config.schema import Config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import copy_file
from workflow_lib.models import fetching
from workflow_lib.models.files import WEIGHT_FILES, find_incompatible_settings, list_model_files
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packable import explain_unpackable
from workflow_lib.models.settings import ModelSource, TokenizerMetadata, WeightsMetadata
from workflow_lib.tasks.base import HeadNeedsDataError


class ModelChecker:
    def __init__(self, config: Config, report: CheckReport) -> None:
        self._config, self._report = config, report
        self._scratch = TemporaryDirectory(prefix="shardline-check-")
        self._root = Path(self._scratch.name)

    def check(self, run_name: str) -> None:
        run, verdict, key = self._config.runs[run_name], self._report, "model.name"
        try:
            folder, weights = self._fetch_model_config(run_name)
            key = "model.tokenizer" if run.model.tokenizer else key
            tokenizer = self._fetch_tokenizer(run_name)
        except ShardlineError as error:
            if isinstance(error.__cause__, LocalEntryNotFoundError | OfflineModeIsEnabled):
                self._mark_skipped(run_name, "the hub cannot be reached, so its model was not looked at", "assets")
            else:
                gate: CheckGate = "linkage" if isinstance(error, fetching.UnknownModelType) else "assets"
                verdict.problems.append(
                    ConfigProblem(gate, ("runs", run_name, *key.split(".")), " ".join(str(error).split()))
                )
                self._mark_skipped(run_name, "its model must be mended first")
            return
        overrides = {
            k: v
            for each in self._config.run_lineage(run_name)
            for k, v in self._config.runs[each].model.overrides.items()
        }
        found = dict(find_incompatible_settings(run.model, weights, tokenizer, run.batching.cutoff_len))
        verdict.problems += [
            ConfigProblem("assets", ("runs", run_name, *key.split(".")), why) for key, why in found.items()
        ]
        verdict.evidence["linkage"].append(f"{run_name}: the model type is `{weights.config.get('model_type')}`")
        verdict.evidence["assets"].append(f"{run_name}: found {weights}, with {tokenizer.vocabulary:,} tokens")
        overrides = {key: value for key, value in overrides.items() if key in weights.config}
        check_packing_support(
            run_name, run, explain_unpackable(weights.config | overrides, run.batching.cutoff_len), verdict
        )
        try:
            head = run.task.stand_in_head(weights.config | overrides, tokenizer)
            net = run.task.learner(head).build_model(ModelLoader(folder, overrides, True, tokenizer)).net
        except HeadNeedsDataError:
            self._mark_skipped(run_name, "its task builds no model without data")
        except Exception as error:  # a model's constructor can raise anything
            own = isinstance(error, ShardlineError)
            why = str(error) if own else f"model.overrides: the model cannot be built ({error}). Correct them."
            verdict.problems.append(problem_from_message("assets", run_name, why, "task"))
            self._mark_skipped(run_name, "its model could not be built")
        else:
            check_modules(run_name, run, net, weights.config | overrides, head, tokenizer, verdict)
            check_memory(
                run_name, run, self._config.cluster, ModelSize.from_model(net, weights.config | overrides), verdict
            )

    def _mark_skipped(self, name: str, why: str, *others: CheckGate) -> None:
        for gate in ("parallelism", "memory", *others):
            self._report.skipped[gate].append(f"{name}: {why}")

    def _fetch_model_config(self, name: str) -> tuple[Path, WeightsMetadata]:
        """Those of the first run in its line have the same shape."""
        line = self._config.run_lineage(name)
        source = self._config.weights_source(line[0])
        vision = next(filter(None, (self._config.runs[each].task.vision_source for each in reversed(line))), None)
        is_pinned = vision == source.vision and not source.is_folder and not (vision and vision.is_folder)
        if is_pinned and (fetched := self._config.layout.weights_metadata(source.slug)).exists():
            return fetched.parent, WeightsMetadata.read(fetched)
        for each in filter(None, [source, vision]):
            if each.is_folder and each.pretrained:
                fetching.require_safetensors(each.name, list_model_files(Path(each.name), WEIGHT_FILES))
        bare = _config_only_source(source).model_copy(update={"vision": vision and _config_only_source(vision)})
        return (folder := self._root / bare.slug), fetching.fetch_weights(bare, folder, self._copy_revision_pin, None)

    def _fetch_tokenizer(self, name: str) -> TokenizerMetadata:
        source = self._config.tokenizer_source(name)
        if not source.is_folder and (fetched := self._config.layout.tokenizer_metadata(source.slug)).exists():
            return TokenizerMetadata.read(fetched)
        return fetching.fetch_tokenizer(
            source, self._root / "tokenizer", self._copy_revision_pin(source.revision_slug), setup_chat_template
        )

    def _copy_revision_pin(self, origin: str) -> Path:
        """A copy, so that checking pins nothing."""
        copy = self._root / f"{origin}.commit"
        if (pinned := self._config.layout.model_commit_file(origin)).exists():
            copy_file(pinned, copy)
        return copy


def _config_only_source(source: ModelSource) -> ModelSource:
    return source.model_copy(update={"pretrained": False})
