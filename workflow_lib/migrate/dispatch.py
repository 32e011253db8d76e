"""Detects which tool a source file belongs to, and calls that tool's translator.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

import re
from pathlib import Path

from workflow_lib.config.loading import load_config
from workflow_lib.config.yaml_documents import ConfigDocument, read_document
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.nested_dicts import iter_leaves
from workflow_lib.migrate.deepspeed import add_deepspeed_config, translate_deepspeed
from workflow_lib.migrate.fengshen import is_fengshen, translate_fengshen
from workflow_lib.migrate.launch_script import read_launch_script, translate_resources
from workflow_lib.migrate.llama_factory import add_positional_arguments, translate_llama_factory
from workflow_lib.migrate.megatron import translate_megatron
from workflow_lib.migrate.mindspeed import translate_mindspeed
from workflow_lib.migrate.prism import translate_prism
from workflow_lib.migrate.shell.script import ParsedScript
from workflow_lib.migrate.translation import ConfigTranslation
from workflow_lib.sources.text import read_lines

MAX_SOURCE_BYTES = 1 << 20
"""The largest script or config that is accepted as a source."""
_DEEPSPEED_KEYS = "zero_optimization train_batch_size train_micro_batch_size_per_gpu fp16 bf16 optimizer"


def translate_source(t: ConfigTranslation) -> str:
    """Translates the file `t.request.source` into `t`, and then applies the user's command-line overrides.

    Returns a description of the source, such as "a Megatron script". Raises `ShardlineError` for an unknown kind.
    """
    path = t.request.source
    if not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
        raise ShardlineError(f"{path} is not a file, or is over 1 MB. Name a launch script or a config.")
    text = "\n".join(line for _, line in read_lines(path, str(path), "utf-8"))
    is_script = path.suffix.lower() not in (".yaml", ".yml", ".json") and not text.lstrip().startswith("{")
    kind = _translate_script(t, text) if is_script else _translate_config_file(t, path, text)
    t.mark_unsupported("env.*", why="if jobs need this variable, export it in `cluster.setup`")
    t.apply_cli_overrides()
    return kind


def _translate_script(t: ConfigTranslation, text: str) -> str:
    script, program = read_launch_script(t, text)
    if re.search("llamafactory|lmf$", program) or t.has_any("finetuning_type lora_target stage"):
        add_positional_arguments(t)
        translate_resources(t)
        translate_llama_factory(t, script)
        return "a LLaMA-Factory script"
    if t.has_any("train_iters train_samples micro_batch_size global_batch_size num_layers"):
        translate_megatron(t, script, program)
        return "a Megatron script"
    if is_fengshen(t):
        translate_fengshen(t, script, program)
        return "a Fengshen script"
    argument = str(t.settings["arguments"].value) if t.has_any("arguments") else ""
    if argument.endswith((".yaml", ".yml")):
        if not (path := Path(t.request.resolve_path(argument))).is_file():
            raise ShardlineError(f"{t.request.source} trains with {argument}, which was not found. Migrate that file.")
        t.mark_not_needed("arguments", why="the file's settings are listed in this table")
        translate_resources(t)
        kind = _translate_config_file(t, path, path.read_text(encoding="utf-8-sig", errors="replace"))
        return f"a script that starts {kind}"
    raise ShardlineError(
        f"{t.request.source} starts {program}, whose flags are not those of Fengshen, Megatron or LLaMA-Factory. "
        "Write the config by hand: `shardline options` lists the settings."
    )


def _translate_config_file(t: ConfigTranslation, path: Path, text: str) -> str:
    is_bare_json = text.lstrip().startswith("{") and '"model_name_or_path"' not in text and '"runs"' not in text
    document = ConfigDocument() if is_bare_json else read_document(path)
    content = document.content
    if "runs" in content and "datasets" in content:
        _add_shardline_run(t, path)
        return "a Shardline config"
    if isinstance(content.get("groups"), dict):
        t.add_document(document)
        translate_prism(t, content)
        return "PRISM's datasets"
    if any(isinstance(content.get(block), dict) for block in ("training", "parallel", "data")):
        t.add_document(document)
        translate_mindspeed(t)
        return "MindSpeed-MM's FSDP2 YAML"
    if content.keys() & {"model_name_or_path", "train_dataset", "finetuning_type", "stage"}:
        t.add_document(document)
        translate_llama_factory(t, ParsedScript())
        return "LLaMA-Factory's YAML"
    if not any(f'"{key}"' in text for key in _DEEPSPEED_KEYS.split()):
        kinds = "a launch script, DeepSpeed's JSON, or the YAML of LLaMA-Factory, MindSpeed-MM or PRISM's datasets"
        raise ShardlineError(f"{path} is not a known kind of source. Name {kinds}.")
    t.infer_ranks()
    add_deepspeed_config(t, (str(path), text), "")
    translate_deepspeed(t, is_standalone=True)
    return "DeepSpeed's JSON"


def _add_shardline_run(t: ConfigTranslation, path: Path) -> None:
    """Loads one run of a Shardline config for export to MindSpeed-MM. Each setting is mapped to itself."""
    config, request = load_config([path]), t.request
    if not request.to_mindspeed:
        raise ShardlineError(f"{path} is a Shardline config already. To export one of its runs, give --to mindspeed.")
    if not request.run and len(config.runs) != 1:
        raise ShardlineError(f"{path} has {len(config.runs)} runs. Choose one with --run: {', '.join(config.runs)}.")
    t.run_name = request.run or next(iter(config.runs))
    run = config.get_run(t.run_name)
    t.config = config.model_dump(mode="json", exclude_unset=True, exclude={"sweeps", "cluster"})
    t.run = t.config["runs"][t.run_name]
    datasets = {name: t.config["datasets"][name] for name in run.data.all_datasets}
    for keys, value in iter_leaves(t.run | {"datasets": datasets}):
        if value not in (None, {}) or keys[:2] == ("data", "datasets"):
            key = ".".join(keys)
            t.add_setting(key, value, path.name)
            t.mark_mapped(key, key)
    t.set_model("")
    for name, dataset in datasets.items():
        if override := t.use_dataset_override(name, or_unnamed=len(datasets) == 1):
            dataset["splits"]["train"] = [override]
