"""Implements `shardline export`, which writes any checkpoint as a model."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.cli.common import CheckpointArgument, ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.config.loading import load_partial_config
from workflow_lib.core.plugins import import_plugins
from workflow_lib.training.settings import Precision


def export(
    checkpoint: CheckpointArgument,
    out: Annotated[Path, Option(help="The folder to write, which must be new or empty.")],
    dtype: Annotated[Precision | None, Option(help="The weights' dtype. By default, the base model's.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write only the LoRA adapter, and do not merge it.")] = False,
    onnx: Annotated[bool, Option("--onnx", help="Also write an ONNX graph, and a script that runs it.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise that graph, and score it on the validation split.")] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint or a final model in transformers' format, with its model card and provenance."""
    if adapter and (onnx or int8):
        raise BadParameter("An ONNX graph holds the whole model. Leave out --adapter.")
    config = load_partial_config(configfile or [])
    import_plugins(config.plugins)
    subject = AuditedCheckpoint.find(checkpoint, config.layout)

    from workflow_lib.audit.export import export_checkpoint  # torch takes seconds to import

    costs = export_checkpoint(subject, out, dtype, adapter, "int8" if int8 else "fp32" if onnx else None)
    if as_json:
        scores = {"int8": [cost._asdict() for cost in costs]} if int8 else {}
        print_json({"out": str(out), **subject.provenance.model_dump(include={"run", "identity", "step"}), **scores})
    else:
        stdout.print("\n".join([f"Wrote {subject} to {out}.", *map(str, costs)]))
