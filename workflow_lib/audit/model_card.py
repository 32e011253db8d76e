"""A Hugging Face model card. It holds no text of the data."""

from collections.abc import Iterator
from contextlib import suppress

from huggingface_hub import EvalResult, ModelCardData

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.lineage import LineageNode, build_lineage_tree
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count, format_setting
from workflow_lib.models.files import has_placeholder_model_type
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
    "training": ("epochs", "max_steps", "learning_rate", "schedule", "weight_decay", "lora", "seed"),
}


def render_model_card(checkpoint: AuditedCheckpoint) -> str:
    made, card = checkpoint.provenance, checkpoint.load_scorecard()
    kind, loads = made.run_config["task"]["kind"], _loads_in_transformers(checkpoint)
    task = _HUB_TASKS.get(kind)
    scores = [
        (split, metric, value)
        for split, each in (card.splits if card else {}).items()
        for metric, value in each.headline.items()
    ]
    results = [
        EvalResult(
            task_type=task or kind,
            dataset_type=split.partition("/")[0],
            dataset_name=split.partition("/")[0],
            dataset_split=split.partition("/")[2],
            metric_type=metric.lower().replace(" ", "_"),
            metric_name=metric,
            metric_value=value,
        )
        for split, metric, value in scores
    ]
    sources = (s for data in made.datasets for s in made.config["datasets"][data.name]["splits"].get(data.split, ()))
    metadata = ModelCardData(
        model_name=made.run,
        library_name="transformers" if loads else "shardline",
        pipeline_tag=task if loads else None,
        base_model=next((each.weights.name for each in made.lineage() if each.weights.commit), None),
        datasets=sorted({s["hub"] for s in sources if isinstance(s, dict) and "hub" in s}) or None,
        tags=["shardline", kind],
        eval_results=results or None,
    )
    return (
        f"---\n{metadata.to_yaml()}\n---\n\n"
        + "\n".join(_render_body(made, scores, card.warnings if card else [], loads))
        + "\n"
    )


def _loads_in_transformers(subject: AuditedCheckpoint) -> bool:
    """The store's own export may be from before such models were kept from transformers."""
    with suppress(ValueError, OSError, ShardlineError):  # its store is gone, or its plugin is not named
        return bool(TASKS.parse(subject.provenance.run_config["task"]).runs_in_transformers(subject.store.spec.head))
    return not has_placeholder_model_type(subject.folder)


def _render_body(
    made: Provenance, scores: list[tuple[str, str, float]], warnings: list[str], loads: bool
) -> Iterator[str]:
    yield f"# {made.run}\n"
    start = "from random weights in the shape of" if not made.run_config["model"]["pretrained"] else "from"
    kind, steps = made.run_config["task"]["kind"], format_count(made.step, "step")
    yield f"A `{kind}` model, trained with Shardline for {steps} {start} `{made.weights}`.\n"
    if not loads:
        yield "Run it with `shardline predict`. Plain transformers cannot decode its outputs.\n"
    if made.labels:
        yield f"Labels: {', '.join(f'`{label}`' for label in made.labels)}.\n"
    if scores:
        yield "## Results\n\n| Split | Metric | Value |\n|---|---|---:|"
        yield from (f"| {split} | {metric} | {value:.4f} |" for split, metric, value in scores)
        yield ""
        yield from (f"**{warning}**\n" for warning in warnings)
    yield "## Training\n\n| Setting | Value |\n|---|---|"
    for block, keys in _CARD_SETTINGS.items():
        given = {key: value for key in keys if (value := made.run_config[block][key]) is not None}
        if "global_batch_tokens" in given:
            del given["global_batch_size"]
        yield from (f"| `{key}` | {format_setting(value)} |" for key, value in given.items())
    yield "\n## Made from\n"
    yield from _render_tree(build_lineage_tree(made))
    yield "\n`provenance.json` has the whole record."
    yield "In this folder, `shardline audit . --verify --allow-missing` checks it."


def _render_tree(node: LineageNode, depth: int = 0) -> Iterator[str]:
    yield f"{'  ' * depth}- {node.title}{f': {node.details}' * bool(node.details)}"
    for child in node.children:
        yield from _render_tree(child, depth + 1) if child.title != "hardware" else ()
