"""Builds a run's model on the meta device, from its config files alone, and holds the run's settings against it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from workflow_lib.chat.templates import prepare_for_chat
from workflow_lib.checks.memory import ModelSize, check_memory
from workflow_lib.checks.modules import as_problem, check_modules
from workflow_lib.checks.packing import check_strategy
from workflow_lib.checks.verdict import Verdict
from workflow_lib.config.problems import Gate, Problem
from workflow_lib.config.schema import Config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import copy_file
from workflow_lib.models import fetching
from workflow_lib.models.files import WEIGHT_FILES, misfits, model_files
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.packable import packing_obstacle
from workflow_lib.models.settings import ModelSource, TokenizerReceipt, WeightsReceipt
from workflow_lib.tasks.base import NeedsData


class ModelChecker:
    def __init__(self, config: Config, verdict: Verdict) -> None:
        self._config, self._verdict = config, verdict
        self._scratch = TemporaryDirectory(prefix="shardline-check-")
        self._root = Path(self._scratch.name)

    def check(self, name: str) -> None:
        run, verdict, key = self._config.runs[name], self._verdict, "model.name"
        try:
            folder, weights = self._weights(name)
            key = "model.tokenizer" if run.model.tokenizer else key
            tokenizer = self._tokenizer(name)
        except ShardlineError as error:
            if isinstance(error.__cause__, LocalEntryNotFoundError | OfflineModeIsEnabled):
                self._give_up(name, "the hub cannot be reached, so its model was not looked at", "assets")
            else:
                gate: Gate = "linkage" if isinstance(error, fetching.UnknownModelType) else "assets"
                verdict.problems.append(Problem(gate, ("runs", name, *key.split(".")), " ".join(str(error).split())))
                self._give_up(name, "its model must be mended first")
            return
        overrides = {
            k: v for each in self._config.line_of(name) for k, v in self._config.runs[each].model.overrides.items()
        }
        found = dict(misfits(run.model, weights, tokenizer, run.batching.cutoff_len))
        verdict.problems += [Problem("assets", ("runs", name, *key.split(".")), why) for key, why in found.items()]
        verdict.evidence["linkage"].append(f"{name}: the model type is `{weights.config.get('model_type')}`")
        verdict.evidence["assets"].append(f"{name}: found {weights}, with {tokenizer.vocabulary:,} tokens")
        overrides = {key: value for key, value in overrides.items() if key in weights.config}
        check_strategy(name, run, packing_obstacle(weights.config | overrides, run.batching.cutoff_len), verdict)
        try:
            head = run.task.stand_in_head(weights.config | overrides, tokenizer)
            net = run.task.learner(head).build_model(Pretrained(folder, overrides, True, tokenizer)).net
        except NeedsData:
            self._give_up(name, "its task builds no model without data")
        except Exception as error:  # a model's constructor can raise anything
            own = isinstance(error, ShardlineError)
            why = str(error) if own else f"model.overrides: the model cannot be built ({error}). Correct them."
            verdict.problems.append(as_problem("assets", name, why, "task"))
            self._give_up(name, "its model could not be built")
        else:
            check_modules(name, run, net, weights.config | overrides, head, tokenizer, verdict)
            check_memory(name, run, self._config.cluster, ModelSize.of(net, weights.config | overrides), verdict)

    def _give_up(self, name: str, why: str, *others: Gate) -> None:
        for gate in ("parallelism", "memory", *others):
            self._verdict.not_run[gate].append(f"{name}: {why}")

    def _weights(self, name: str) -> tuple[Path, WeightsReceipt]:
        """Those of the first run in its line have the same shape."""
        line = self._config.line_of(name)
        source = self._config.weights_source(line[0])
        vision = next(filter(None, (self._config.runs[each].task.vision_source for each in reversed(line))), None)
        is_pinned = vision == source.vision and not source.is_folder and not (vision and vision.is_folder)
        if is_pinned and (fetched := self._config.layout.weights(source.slug)).exists():
            return fetched.parent, WeightsReceipt.read(fetched)
        for each in filter(None, [source, vision]):
            if each.is_folder and each.pretrained:
                fetching.require_safetensors(each.name, model_files(Path(each.name), WEIGHT_FILES))
        bare = _without_weights(source).model_copy(update={"vision": vision and _without_weights(vision)})
        return (folder := self._root / bare.slug), fetching.fetch_weights(bare, folder, self._pin, None)

    def _tokenizer(self, name: str) -> TokenizerReceipt:
        source = self._config.tokenizer_source(name)
        if not source.is_folder and (fetched := self._config.layout.tokenizer(source.slug)).exists():
            return TokenizerReceipt.read(fetched)
        return fetching.fetch_tokenizer(source, self._root / "tokenizer", self._pin(source.origin), prepare_for_chat)

    def _pin(self, origin: str) -> Path:
        """A copy, so that checking pins nothing."""
        copy = self._root / f"{origin}.commit"
        if (pinned := self._config.layout.pin(origin)).exists():
            copy_file(pinned, copy)
        return copy


def _without_weights(source: ModelSource) -> ModelSource:
    return source.model_copy(update={"pretrained": False})
