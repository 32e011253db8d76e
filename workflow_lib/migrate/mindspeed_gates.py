"""MindSpeed-MM's own checklist, as far as it can be run without MindSpeed."""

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
_NEEDS_MINDSPEED = "this needs MindSpeed itself"


def run_mindspeed_gates(
    content: dict[str, Any], shardline_gates: Mapping[str, GateResult], problems: list[str]
) -> Iterator[GateResult]:
    written = {".".join(keys): value for keys, value in iter_leaves(content) if value not in (None, [])}
    plugins = written.get("training.plugin", [])
    ids = {"--model-id": written.get("model.model_id"), "--dataset-type": written.get(f"{DATASET_PARAM}.dataset_type")}
    lacking = [
        f"{option} was not given. Give the name that its plugin registers." for option, id in ids.items() if not id
    ]
    lacking += ["Give --plugin twice: the model's package, and the data's."] * (len(plugins) < 2)
    yield GateResult(
        "G1 linkage: both ids and both plugins are named",
        lacking,
        [f"{key}: {value}" for key, value in (ids | {"--plugin": plugins}).items() if value],
    )
    yield GateResult("G1 linkage: the plugins import, and register those ids", not_run=[_NEEDS_MINDSPEED])
    yield shardline_gates["assets"]._replace(name="G2 assets")
    strict = {
        key.removeprefix(f"{BASIC_PARAMS}.").partition(".")[0] for key in written if key.startswith(f"{BASIC_PARAMS}.")
    }
    undeclared = [
        f"{BASIC_PARAMS}.{key} is not declared. Move it to the `*_extra` block."
        for key in sorted(strict - BASIC_PARAM_KEYS)
    ]
    yield GateResult("G3 layering", undeclared, [f"basic_parameters has {', '.join(sorted(strict))}"])
    yield shardline_gates["parallelism"]._replace(
        name="G4 parallel: patterns and dtypes, on transformers' build of the model"
    )
    missing = [f"{key} is missing. Give it." for key in REQUIRED_KEYS if key not in written]
    yield GateResult(
        "G5 completeness",
        [*problems, *missing],
        [f"{len(REQUIRED_KEYS) - len(missing)} of {len(REQUIRED_KEYS)} mandatory fields are written"],
    )
    why = f"{_NEEDS_MINDSPEED}, whose plugin may name modules otherwise. G4 lists the large ones that are left out"
    yield GateResult("G6 coverage, on the plugin's own model", not_run=[why])
    yield GateResult("MindSpeed parses the file", not_run=[_NEEDS_MINDSPEED])
