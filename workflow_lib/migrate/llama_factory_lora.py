"""Translates LLaMA-Factory's LoRA, DoRA and QLoRA settings, in the main format or that of v1.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

from workflow_lib.migrate.converters import one_of, to_bool, to_float, to_int, to_str_list
from workflow_lib.migrate.translation import PERFORMANCE_ONLY_REASON, UNSET, ConfigTranslation

_QUANTIZATION_KEYS = (
    "quantization_bit quantization_method quantization_type quantization_device_map double_quantization quant_config "
    "quant_config.*"
)
_NO_DOUBLE_QUANTIZATION = "Shardline keeps the scales of the 4-bit blocks in fp32, and does not round them to 8 bits"
_COMPUTE_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def translate_lora(t: ConfigTranslation, is_v1: bool, kind: str | None) -> None:
    """Sets `training.lora` if the source trains adapters. `kind` is the task. Set `training.precision` first."""
    keys, default = "finetuning_type peft_config.name", None if is_v1 or t.has_any("finetuning_type") else "lora"
    if t.get_value(keys, one_of(("lora", "full")), default) == "lora":
        rank = t.get_value("lora_rank peft_config.r", to_int, 8)
        why = "" if t.has_any(keys) else "LoRA is LLaMA-Factory's default"
        t.set_target("training.lora.rank", rank, f"lora_rank {keys} peft_config.r", why)
        _translate_adapters(t, is_v1, kind)
        _translate_quantization(t)
    keys = "finetuning_type peft_config lora_rank lora_alpha lora_dropout lora_target use_dora additional_target"
    t.mark_not_needed(keys, why="all weights are trained")
    t.support_only(_QUANTIZATION_KEYS, (False,), "only a model with LoRA adapters can be quantised")
    t.support_only("use_rslora peft_config.use_rslora pissa_init loraplus_*", (False,), "Shardline has no such method")


def _translate_adapters(t: ConfigTranslation, is_v1: bool, kind: str | None) -> None:
    t.map_setting("lora_alpha peft_config.lora_alpha", "training.lora.alpha", to_int, 16 if is_v1 else UNSET)
    if kind == "dpo" and not is_v1:
        t.mark_not_needed("lora_dropout", why="LLaMA-Factory's DPO turns off all dropout, that of the adapters too")
    else:
        keys = "lora_dropout peft_config.lora_dropout"
        t.map_setting(keys, "training.lora.dropout", to_float, 0.05 if is_v1 else UNSET)
    keys = "lora_target peft_config.target_modules"
    if (modules := t.get_value(keys, to_str_list, ["all"])) == ["all"]:
        t.set_target("training.lora.targets", [], keys, "with no targets, every linear layer gets an adapter")
    else:
        t.set_target("training.lora.targets", [f"*.{name}" for name in modules], keys)
    t.map_setting("use_dora peft_config.use_dora", "training.lora.dora", to_bool)
    keys, why = "additional_target peft_config.modules_to_save", "tied embeddings stay tied, where peft unties them"
    t.map_setting(keys, "training.lora.modules_to_save", to_str_list, why=why)


def _translate_quantization(t: ConfigTranslation) -> None:
    bits_keys, method_keys = "quantization_bit quant_config.quantization_bit", "quantization_method quant_config.name"
    type_keys = "quantization_type quant_config.quantization_type"
    has_bits = any(t.settings[key].value is not None for key in t.match_keys(bits_keys))
    if not has_bits and t.get_value("quant_config.name") != "bnb":  # v1's `bnb` means 4 bits unless it says otherwise
        t.mark_not_needed(_QUANTIZATION_KEYS, why="nothing is quantised without `quantization_bit`")
    elif has_bits and not t.get_value(bits_keys, one_of(["4"])):
        t.mark_not_needed(_QUANTIZATION_KEYS, why="`quantization_bit` is not carried over")
    else:
        t.get_value(method_keys, one_of(("bnb", "bitsandbytes", "auto")))  # marks any other value as unsupported
        t.get_value(type_keys, one_of(["nf4"]))
        t.set_target("training.lora.quantize", "nf4", f"{bits_keys} {method_keys} {type_keys}")
        keys = "double_quantization quant_config.double_quantization"
        if not t.has_any(keys):
            t.assumptions.append(f"LLaMA-Factory's default of double quantisation is lost: {_NO_DOUBLE_QUANTIZATION}")
        t.support_only(keys, (False,), _NO_DOUBLE_QUANTIZATION)
        dtype = _COMPUTE_DTYPES[t.run["training"]["precision"]]
        t.support_only("quant_config.compute_dtype", (dtype,), f"4-bit layers compute in the run's precision, {dtype}")
        t.mark_not_needed("quantization_device_map", why=PERFORMANCE_ONLY_REASON)
