"""Renders a checkpoint's Hugging Face model card. The card quotes no text from the data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from huggingface_hub import EvalResult, ModelCardData

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.lineage import LineageNode, build_lineage_tree
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count, format_score, format_setting
from workflow_lib.models.files import has_placeholder_model_type
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX
from workflow_lib.tasks.base import TASKS
from workflow_lib.training.provenance import Provenance

_HUB_TASKS = {
    "ner": "token-classification",
    "classification": "text-classification",
    "masked_lm": "fill-mask",
    "vla": "robotics",
    **dict.fromkeys(("causal_lm", "sft", "dpo"), "text-generation"),
}
_CARD_SETTINGS = {
    "batching": ("global_batch_size", "global_batch_tokens", "cutoff_len"),
    "training": ("epochs", "max_steps", "max_tokens", "learning_rate", "schedule", "weight_decay", "lora", "seed"),
}

_Score = tuple[str, str, float]
"""A `dataset/split`, a metric and its value."""


def render_model_card(checkpoint: AuditedCheckpoint, int8_costs: Sequence[str] = ()) -> str:
    """Returns the card as Markdown with the hub's YAML header: the scores, the main settings and the lineage.

    `int8_costs` has a sentence for each split on which a quantised ONNX graph was scored.
    """
    provenance, scorecard = checkpoint.provenance, checkpoint.load_scorecard()
    kind, in_transformers = provenance.run_config["task"]["kind"], _runs_in_transformers(checkpoint)
    splits, warnings = (scorecard.splits, scorecard.warnings) if scorecard else ({}, [])
    scores = [(split, metric, value) for split in splits for metric, value in splits[split].headline.items()]
    settings = provenance.config["datasets"]
    sources = (source for data in provenance.datasets for source in settings[data.name]["splits"].get(data.split, ()))
    is_adapter = "adapter_config.json" in provenance.files
    metadata = ModelCardData(
        model_name=provenance.run,
        library_name="peft" if is_adapter else "transformers" if in_transformers else "shardline",
        pipeline_tag=_HUB_TASKS.get(kind) if in_transformers else None,
        base_model=next((base.weights.name for base in provenance.lineage() if base.weights.commit), None),
        base_model_relation="adapter" if is_adapter and provenance.weights.commit else None,
        datasets=sorted({source["hub"] for source in sources if isinstance(source, dict) and "hub" in source}) or None,
        tags=["shardline", kind],
        eval_results=[_to_eval_result(_HUB_TASKS.get(kind, kind), *score) for score in scores] or None,
    )
    body = "\n".join(_render_body(provenance, scores, warnings, in_transformers, int8_costs))
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}\n"


def _to_eval_result(task: str, key: str, metric: str, value: float) -> EvalResult:
    """Reports a score without leaks as another metric of the same split, since the hub expects a real split's name."""
    dataset, _, split = key.removesuffix(WITHOUT_LEAKS_SUFFIX).partition("/")
    metric += WITHOUT_LEAKS_SUFFIX if key.endswith(WITHOUT_LEAKS_SUFFIX) else ""
    metric_type = metric.lower().replace(" ", "_")
    return EvalResult(task, dataset, dataset, metric_type, value, dataset_split=split, metric_name=metric)


def _runs_in_transformers(checkpoint: AuditedCheckpoint) -> bool:
    """Asks the task first, since an old export may lack the placeholder model type that marks such a model."""
    with suppress(ValueError, OSError, ShardlineError):  # the store is gone, or the task's plugin is not loaded
        task = TASKS.parse(checkpoint.provenance.run_config["task"])
        return bool(task.runs_in_transformers(checkpoint.store.spec.head))
    return not has_placeholder_model_type(checkpoint.folder)


def _render_body(
    provenance: Provenance, scores: list[_Score], warnings: list[str], portable: bool, int8_costs: Sequence[str]
) -> Iterator[str]:
    """Yields the lines of the card. A `portable` model runs in plain transformers."""
    run, steps = provenance.run_config, format_count(provenance.step, "step")
    start = "from" if run["model"]["pretrained"] else "from random weights in the shape of"
    yield f"# {provenance.run}\n"
    yield f"A `{run['task']['kind']}` model, trained with Shardline for {steps} {start} `{provenance.weights}`.\n"
    if not portable:
        yield "Run it with `shardline predict`. Plain transformers cannot decode its outputs.\n"
    if "model.onnx" in provenance.files:
        usage = (
            '`python predict.py "A text."` runs `model.onnx`, with only numpy, onnxruntime and tokenizers installed.'
        )
        yield " ".join([usage, *int8_costs]) + "\n"
    if provenance.labels:
        yield f"Labels: {', '.join(f'`{label}`' for label in provenance.labels)}.\n"
    if scores:
        yield "## Results\n\n| Split | Metric | Value |\n|---|---|---:|"
        yield "".join(f"| {split} | {metric} | {format_score(metric, value)} |\n" for split, metric, value in scores)
        yield from (f"**{warning}**\n" for warning in warnings)
    yield "## Training\n\n| Setting | Value |\n|---|---|"
    shown = {key: run[block][key] for block, keys in _CARD_SETTINGS.items() for key in keys}
    if shown["global_batch_tokens"] is not None:
        del shown["global_batch_size"]
    yield from (f"| `{key}` | {format_setting(value)} |" for key, value in shown.items() if value is not None)
    if licenses := dict(_iter_licenses(provenance)):
        yield "\n## Licences\n\nThese may bind the model too.\n"
        yield from (f"- {subject}: {name}" for subject, name in licenses.items())
    yield "\n## Made from\n"
    yield from _render_tree(build_lineage_tree(provenance))
    yield "\n`provenance.json` has the whole record."
    yield "In this folder, `shardline audit . --verify --allow-missing` checks the files against that record."


def _iter_licenses(provenance: Provenance) -> Iterator[tuple[str, str]]:
    """Yields each base model and dataset of the lineage whose licence is known, with that licence."""
    for ancestor in provenance.lineage():
        if ancestor.weights.license:
            yield f"the model `{ancestor.weights.name}`", ancestor.weights.license
        for data in ancestor.datasets:
            if name := ancestor.config["datasets"][data.name].get("license"):
                yield f"the dataset `{data.name}`", name


def _render_tree(node: LineageNode, depth: int = 0) -> Iterator[str]:
    """Yields the tree as a nested Markdown list, without the hardware and its host names."""
    yield f"{'  ' * depth}- {node.title}" + (f": {node.details}" if node.details else "")
    yield from (line for child in node.children if child.title != "hardware" for line in _render_tree(child, depth + 1))
