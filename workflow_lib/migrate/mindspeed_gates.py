"""Checks an exported config against MindSpeed-MM's migration checklist (G1 to G6), without MindSpeed installed.

A gate is one item of that checklist, or one category of `shardline check`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from workflow_lib.core.nested_dicts import iter_leaves
from workflow_lib.migrate.mindspeed import BASIC_PARAM_KEYS, BASIC_PARAMS, DATALOADER_PARAM, DATASET_PARAM
from workflow_lib.migrate.reports import GateResult

REQUIRED_KEYS = (
    *("model.model_id", "model.model_name_or_path", f"{DATASET_PARAM}.dataset_type", f"{BASIC_PARAMS}.dataset"),
    f"{DATASET_PARAM}.preprocess_parameters.model_name_or_path",
    *(f"{DATALOADER_PARAM}.{key}" for key in ("dataloader_mode", "sampler_type", "shuffle", "drop_last", "pin_memory")),
    f"{DATALOADER_PARAM}.collate_param.model_name",
    *(f"training.{key}" for key in ("lr", "micro_batch_size", "train_iters", "plugin")),
)
"""The dotted keys that MindSpeed-MM's YAML must have."""
_NEEDS_MINDSPEED = "this check needs MindSpeed itself"


def run_mindspeed_gates(
    content: dict[str, Any], shardline_gates: Mapping[str, GateResult], problems: list[str]
) -> Iterator[GateResult]:
    """Yields a result for each gate of the checklist. Gates that need MindSpeed itself are reported as not run.

    `content` is the exported MindSpeed-MM config. `shardline_gates` has the results of `shardline check` on the run,
    by category, which G2 and G4 reuse. `problems` are messages about what is invalid in the run or cannot be exported,
    and any of them fails G5.
    """
    written = {".".join(keys): value for keys, value in iter_leaves(content) if value not in (None, [])}
    plugins = written.get("training.plugin", [])
    ids = {"--model-id": written.get("model.model_id"), "--dataset-type": written.get(f"{DATASET_PARAM}.dataset_type")}
    errors = [f"{option} was not given. Give the name that your plugin registers." for option in ids if not ids[option]]
    if len(plugins) < 2:
        errors.append("Give --plugin twice: the model's package, and the data's.")
    evidence = [f"{option}: {value}" for option, value in (ids | {"--plugin": plugins}).items() if value]
    yield GateResult("G1 linkage: both ids and both plugins are named", errors, evidence)
    yield GateResult("G1 linkage: the plugins import, and register those ids", not_run=[_NEEDS_MINDSPEED])
    yield shardline_gates["assets"]._replace(name="G2 assets")
    prefix = f"{BASIC_PARAMS}."
    basic_keys = sorted({key.removeprefix(prefix).partition(".")[0] for key in written if key.startswith(prefix)})
    undeclared = [key for key in basic_keys if key not in BASIC_PARAM_KEYS]
    errors = [f"{prefix}{key} is not declared. Move the key to the `*_extra` block." for key in undeclared]
    yield GateResult("G3 layering", errors, [f"basic_parameters has {', '.join(basic_keys)}"])
    name = "G4 parallel: patterns and dtypes, on transformers' build of the model"
    yield shardline_gates["parallelism"]._replace(name=name)
    missing = [f"{key} is missing. Add the key to config.yaml." for key in REQUIRED_KEYS if key not in written]
    evidence = [f"{len(REQUIRED_KEYS) - len(missing)} of {len(REQUIRED_KEYS)} mandatory fields are written"]
    yield GateResult("G5 completeness", [*problems, *missing], evidence)
    why = f"{_NEEDS_MINDSPEED}, whose plugin may name modules differently. G4 lists the large modules that are left out"
    yield GateResult("G6 coverage, on the plugin's own model", not_run=[why])
    yield GateResult("MindSpeed parses the file", not_run=[_NEEDS_MINDSPEED])
