"""Implements `shardline predict`, which runs a trained model on new text.

For a model that takes images, a text may also be the path of an image.
"""

import io
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from workflow_lib.cli.common import ConfigFilesOption, stdout
from workflow_lib.cli.dataset_options import EncodingOption, build_dataset_settings
from workflow_lib.config.loading import DEFAULT_CONFIG, load_config, load_partial_config
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.models.settings import is_checkpoint
from workflow_lib.sources.text import decode_lines, read_lines
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.training.store import RunStore


def predict(
    run_or_model: Annotated[str, Argument(help="A run of the config, or the folder of a model or checkpoint.")],
    texts: Annotated[list[str] | None, Argument(help="The texts. By default, the lines of standard input.")] = None,
    file: Annotated[Path | None, Option(help="Read the lines of this file.")] = None,
    encoding: EncodingOption = None,
    device: Annotated[str, Option(help="auto, cuda or cpu.")] = "auto",
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in a reply or a continuation.")] = 256,
    temperature: Annotated[float, Option(min=0, help="Above 0, sample the text. By default it is greedy.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1, help="Sample from the likeliest tokens, with this sum.")] = 1.0,
    seed: Annotated[int, Option(min=0, help="Seeds the sampling.")] = 0,
    configfile: ConfigFilesOption = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each text.")] = False,
) -> None:
    """Run a trained model on plain text. Its task decides the output: entities, a label, a reply or a continuation."""
    if texts and file:
        raise BadParameter("Give texts or --file, not both.")
    if device not in ("auto", "cuda", "cpu"):
        raise BadParameter("is not auto, cuda or cpu.", param_hint="--device")
    if not temperature and (top_p < 1 or seed):
        raise BadParameter("--top-p and --seed are for sampling. Give --temperature too, such as 0.7.")
    build_dataset_settings(Path(), "conll", None, encoding=encoding)  # refuses an unknown encoding
    folder, task = _find_model(run_or_model, configfile or [])
    lines = list(_read_input_lines(texts, file, encoding or "utf-8"))

    from workflow_lib.inference.text_predictor import TextPredictor  # torch takes seconds to import

    predictor = TextPredictor(
        folder, device=device, task=task, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed
    )
    for prediction in predictor(lines):
        if as_json:
            print(json.dumps(prediction, ensure_ascii=False))
        else:
            _print_prediction(prediction)
    for warning, count in predictor.counts.items():
        console.print(f"Warning: {warning}: {count:,}.", style="yellow")


def _find_model(name: str, configfiles: list[Path]) -> tuple[Path, TaskSettings | None]:
    """Returns the model's folder, and for a run of the config also the run's current task settings."""
    if (
        (Path(name) / "config.json").is_file()
        or is_checkpoint(Path(name))
        or "/" in name
        or not (configfiles or DEFAULT_CONFIG.is_file())
    ):
        import_plugins(load_partial_config(configfiles).plugins)
        return Path(name), None
    config = load_config(configfiles)
    task, folder = config.get_run(name).task, config.layout.run(name).model
    if folder.is_dir():
        return folder, task
    if not (store := RunStore.for_run_if_planned(config.layout, name)) or not (steps := store.checkpoint_steps()):
        raise ShardlineError(f"The run '{name}' has no model yet. Train it with `snakemake --cores 2`.")
    console.print(f"'{name}' has no final model yet. This is its checkpoint of step {steps[-1]:,}.", style="yellow")
    return store.checkpoint_dir(steps[-1]), task


def _read_input_lines(texts: list[str] | None, file: Path | None, encoding: str) -> Iterator[str]:
    if texts:
        if len(texts) == 1 and "\n" not in texts[0] and len(texts[0]) < 256 and _is_text_file(Path(texts[0])):
            raise BadParameter(f"{texts[0]} is a file. To read it, give --file {texts[0]}.")
        yield from (text.encode(errors="replace").decode() for text in texts)
    elif file:
        yield from (line for _, line in read_lines(file, str(file), encoding))
    elif sys.stdin.isatty():
        raise BadParameter("Give some text, or --file, or pipe lines in.")
    else:
        yield from (line for _, line in decode_lines(io.BytesIO(sys.stdin.buffer.read()), "standard input", encoding))


def _is_text_file(path: Path) -> bool:
    return path.suffix.lower()[1:] not in IMAGE_SUFFIXES and path.is_file()


def _print_prediction(prediction: dict[str, Any]) -> None:
    stdout.print(prediction["text"], style="bold")
    if "label" in prediction:
        stdout.print("  {confidence:.2f}  {label}".format(**prediction))
    if "output" in prediction:
        stdout.print(textwrap.indent(prediction["output"], "  "))
    for entity in prediction.get("entities", ()):
        stdout.print("  {start:>4} {end:>4}  {confidence:.2f}  {label}  {text}".format(**entity))
