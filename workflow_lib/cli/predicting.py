"""Implements `shardline predict`, which runs a trained model on new text.

For a model that takes images, a text may also be the path of an image.
"""

import json
import re
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import tee
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.cli.common import ConfigFilesOption, stdout
from workflow_lib.cli.dataset_options import EncodingOption, FormatOption, OverridesOption, build_dataset_settings
from workflow_lib.cli.predict_inputs import check_texts, read_file, read_texts
from workflow_lib.config.loading import DEFAULT_CONFIG, load_config, load_partial_config
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.core.plugins import import_plugins
from workflow_lib.inference.settings import InferencePrecision
from workflow_lib.models.settings import is_checkpoint
from workflow_lib.scoring.calibration import MIN_PREDICTIONS, Calibration
from workflow_lib.sources.patterns import describe_missing_path, is_pattern
from workflow_lib.training.store import RunStore

PROGRESS_SECONDS = 10
_IDENTITY = re.compile("[0-9a-f]{6,16}")


def predict(
    run_or_model: Annotated[str, Argument(help="A run of the config, or the folder of a model or checkpoint.")],
    texts: Annotated[list[str] | None, Argument(help="The texts. By default, the lines of standard input.")] = None,
    file: Annotated[Path | None, Option(help="Read this file: prose by line, or else by record.")] = None,
    format: FormatOption = None,
    options: OverridesOption = None,
    encoding: EncodingOption = None,
    device: Annotated[str, Option(help="auto, cuda or cpu.")] = "auto",
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in a reply or a continuation.")] = 256,
    temperature: Annotated[float, Option(min=0, help="Above 0, sample the text. By default it is greedy.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1, help="Sample from the likeliest tokens, with this sum.")] = 1.0,
    seed: Annotated[int, Option(min=0, help="Seeds the sampling.")] = 0,
    min_confidence: Annotated[float, Option(min=0, max=1, help="Leave out less confident entities or labels.")] = 0.0,
    precision: Annotated[InferencePrecision | None, Option(help="By default, the run's. int8 is for CPUs.")] = None,
    configfile: ConfigFilesOption = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each text.")] = False,
) -> None:
    """Run a trained model on texts or a file. It gives entities, a label, a reply or a continuation."""
    if texts and file:
        raise BadParameter("Give texts or --file, not both.")
    if (format or options) and not file:
        raise BadParameter("--format and --set go with --file.")
    if device not in ("auto", "cuda", "cpu"):
        raise BadParameter("is not auto, cuda or cpu.", param_hint="--device")
    if not temperature and (top_p < 1 or seed):
        raise BadParameter("--top-p and --seed are for sampling. Give --temperature too, such as 0.7.")
    build_dataset_settings(Path(), "conll", None, encoding=encoding)  # refuses an unknown encoding
    folder, run = _find_model(run_or_model, configfile or [])
    if not file:
        check_texts(texts or [])
    elif not file.exists() and not is_pattern(str(file)):
        raise ShardlineError(describe_missing_path(file))

    from workflow_lib.inference.text_predictor import TextPredictor  # torch takes seconds to import

    predictor = TextPredictor(
        folder,
        device=device,
        task=run.task if run else None,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        min_confidence=min_confidence,
        precision=precision or (run.inference.precision if run else None),
    )
    if min_confidence:
        _describe_threshold(predictor.calibration, min_confidence)
    if file:
        inputs = read_file(file, format, options, encoding, predictor.task)
    else:
        inputs = read_texts(texts or [], encoding or "utf-8", predictor.task)
    for_origins, for_model = tee(inputs)
    answers = _show_progress(predictor(each.content for each in for_model))
    for answer, (_, origin) in zip(answers, for_origins, strict=True):
        if as_json:
            print(json.dumps(origin | answer, ensure_ascii=False))
        else:
            _print_prediction(answer)
    for warning, count in predictor.counts.items():
        console.print(f"Warning: {warning}: {count:,}.", style="yellow")


def _find_model(name: str, configfiles: list[Path]) -> tuple[Path, RunSettings | None]:
    """Returns the model's folder, and for a run of the config also the run's current settings."""
    is_folder = (Path(name) / "config.json").is_file() or is_checkpoint(Path(name))
    if is_folder or "/" in name or _IDENTITY.fullmatch(name) or not (configfiles or DEFAULT_CONFIG.is_file()):
        partial_config = load_partial_config(configfiles)
        import_plugins(partial_config.plugins)
        with suppress(ShardlineError):  # `TextPredictor` says what is wrong with the folder
            return Path(name) if is_folder else AuditedCheckpoint.find(name, partial_config.layout).folder, None
        return Path(name), None
    config = load_config(configfiles)
    run, folder = config.get_run(name), config.layout.run(name).model
    if folder.is_dir():
        return folder, run
    if not (store := RunStore.for_run_if_planned(config.layout, name)) or not (steps := store.checkpoint_steps()):
        raise ShardlineError(f"The run '{name}' has no model yet. Train it with `snakemake --cores 2`.")
    console.print(f"'{name}' has no final model yet. This is its checkpoint of step {steps[-1]:,}.", style="yellow")
    return store.checkpoint_dir(steps[-1]), run


def _describe_threshold(calibration: Calibration | None, min_confidence: float) -> None:
    """Says on standard error what precision and recall the threshold gave on the validation data."""
    if not calibration:
        why = f"Only a run's final model and its exports are, given {MIN_PREDICTIONS} validation predictions or more."
        console.print(f"Warning: this model's confidences are not calibrated. {why}", style="yellow")
        return

    def describe(threshold: float) -> str:
        precision, recall = calibration.validation.at_threshold(threshold)
        return "nothing" if precision is None else f"precision {100 * precision:.1f} and recall {100 * recall:.1f}"

    splits = join_with_and(calibration.fitted_on)
    console.print(f"On {splits}, {min_confidence:.2f} gives {describe(min_confidence)}, and 0 gives {describe(0)}.")


def _show_progress(answers: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the answers, and counts them on standard error now and then, unless they go to the terminal too."""
    began = shown = time.monotonic()
    for count, answer in enumerate(answers, 1):
        if (now := time.monotonic()) - shown > PROGRESS_SECONDS and not sys.stdout.isatty():
            console.print(f"{format_count(count, 'text')}, {count / (now - began):,.1f} a second.")
            shown = now
        yield answer


def _print_prediction(prediction: dict[str, Any]) -> None:
    stdout.print(prediction["text"], style="bold")
    if "label" in prediction:
        stdout.print("  {confidence:.2f}  {label}".format(**prediction))
    if "output" in prediction:
        stdout.print(textwrap.indent(prediction["output"], "  "))
    for entity in prediction.get("entities", ()):
        stdout.print("  {start:>4} {end:>4}  {confidence:.2f}  {label}  {text}".format(**entity))
