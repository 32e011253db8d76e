"""A tiny random model of every supported family, saved as the family's repositories on the hub are."""

import io
import json
from dataclasses import dataclass, field
from typing import Any

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file

from tests.support.language import T5_SIZES, byte_tokenizer, sentences
from tests.support.models import tiny_tokenizer

WINDOW = 6
"""Shorter than most samples, in the tests' own sequences and in the sample data."""
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
BERT = ENCODER | {"pad_token_id": 0, "max_position_embeddings": 514}
DEBERTA = BERT | {
    "relative_attention": True,
    "position_buckets": 8,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pooler_hidden_size": 32,
}
MODERNBERT = BERT | {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"}
MODERNBERT |= dict.fromkeys(("bos_token_id", "cls_token_id"), 2) | dict.fromkeys(("eos_token_id", "sep_token_id"), 3)
SLIDING = DECODER | {"sliding_window": WINDOW}
QWEN = SLIDING | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = SLIDING | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA4 = DECODER | {"intermediate_size_mlp": 64, "num_local_experts": 4, "interleave_moe_layer_step": 2}
LLAMA4 |= {"no_rope_layer_interval": 2, "attention_chunk_size": WINDOW, "floor_scale": 4, "attn_scale": 0.5}
QWEN3_5 = DECODER | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
QWEN3_5 |= {f"linear_{key}": 8 for key in ("key_head_dim", "value_head_dim")}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# These small heads' outputs can be nearly zero. Under the default epsilon their norm magnifies bf16's rounding, which
# then moves the gradient by a third, in plain transformers too.
QWEN3_5 |= {"rms_norm_eps": 1e-3}
QWEN3_5 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
VISION = ENCODER | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
LLAMA4_VISION = VISION | {"intermediate_size": 128, "vision_output_dim": 32}
LLAMA4_VISION |= {"projector_input_dim": 32, "projector_output_dim": 32}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    """The class that the hub's files were saved from."""
    config: dict[str, Any]
    """The config, or the `text_config` of a model that has `vision`."""
    packs: bool = True
    vision: dict[str, Any] | None = None
    outer_config: dict[str, Any] = field(default_factory=dict)
    is_pickled: bool = False

    @property
    def tasks(self):
        if self.architecture.endswith(("MaskedLM", "PreTraining")):
            return ("ner", "classification")
        return ("seq2seq",) if self.model_type == "t5" else ("causal_lm",)


FAMILIES = {
    "BERT": Family("bert", "BertForPreTraining", BERT, is_pickled=True),
    "RoBERTa": Family("roberta", "RobertaForMaskedLM", BERT | {"type_vocab_size": 1}),
    "XLM-R": Family("xlm-roberta", "XLMRobertaForMaskedLM", BERT | {"type_vocab_size": 1}),
    "DeBERTa-v2": Family("deberta-v2", "DebertaV2ForMaskedLM", DEBERTA | {"conv_kernel_size": 3}, packs=False),
    "DeBERTa-v3": Family("deberta-v2", "DebertaV2ForMaskedLM", DEBERTA, packs=False, is_pickled=True),
    "ModernBERT": Family("modernbert", "ModernBertForMaskedLM", MODERNBERT),
    "MPNet": Family("mpnet", "MPNetForMaskedLM", BERT | {"pad_token_id": 1}, packs=False),
    "ELECTRA": Family("electra", "ElectraForPreTraining", BERT | {"embedding_size": 16}),
    "Llama-3": Family("llama", "LlamaForCausalLM", DECODER | {"rope_parameters": LLAMA3_ROPE}),
    "Llama-4": Family("llama4", "Llama4ForConditionalGeneration", LLAMA4, vision=LLAMA4_VISION),
    "Mistral": Family("mistral", "MistralForCausalLM", SLIDING),
    "Mixtral": Family("mixtral", "MixtralForCausalLM", SLIDING | EXPERTS),
    "Qwen2.5": Family("qwen2", "Qwen2ForCausalLM", QWEN | {"tie_word_embeddings": True}),
    "Qwen3": Family("qwen3", "Qwen3ForCausalLM", QWEN),
    "Qwen3-MoE": Family("qwen3_moe", "Qwen3MoeForCausalLM", QWEN | EXPERTS | {"moe_intermediate_size": 16}),
    "Qwen3.5": Family(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        QWEN3_5 | {"tie_word_embeddings": True},
        packs=False,
        vision={"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 4, "out_hidden_size": 32},
        outer_config={"tie_word_embeddings": True},
    ),
    "Gemma-2": Family(
        "gemma2", "Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
    ),
    "Gemma-3-1B": Family("gemma3_text", "Gemma3ForCausalLM", GEMMA),
    "Gemma-3-4B": Family(
        "gemma3", "Gemma3ForConditionalGeneration", GEMMA, vision=VISION, outer_config={"mm_tokens_per_image": 4}
    ),
    "Phi-3": Family("phi3", "Phi3ForCausalLM", SLIDING),
    "OLMo-2": Family("olmo2", "Olmo2ForCausalLM", DECODER),
    "gpt-oss": Family("gpt_oss", "GptOssForCausalLM", SLIDING | EXPERTS),
    "GPT-2": Family("gpt2", "GPT2LMHeadModel", BERT | {"bos_token_id": 0, "eos_token_id": 0}),
    "T5": Family("t5", "T5ForConditionalGeneration", ENCODER | T5_SIZES | {"pad_token_id": 0}),
}


def save_family(folder, name):
    family = FAMILIES[name]
    folder.mkdir(parents=True)
    if family.model_type == "deberta-v2":
        vocab_size = save_sentencepiece_model(folder)
    else:
        tokenizer = tiny_tokenizer() if "ner" in family.tasks else byte_tokenizer()
        tokenizer.save_pretrained(folder)
        vocab_size = len(tokenizer)
    settings = family.config | {"vocab_size": vocab_size}
    if family.vision:
        settings = {"text_config": settings, "vision_config": family.vision} | family.outer_config
    torch.manual_seed(0)
    model = getattr(transformers, family.architecture)(transformers.AutoConfig.for_model(family.model_type, **settings))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 1 or key.endswith("sinks"):  # large enough that attention is sharp
                weight.normal_(std=0.2 if weight.ndim > 1 else 2)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="100KB" if family.model_type == "qwen3_5" else "1GB")
    if family.model_type == "qwen3_5":
        _use_qwen_shard_names(folder)
    if family.is_pickled:
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    return folder


def save_sentencepiece_model(folder, vocab_size=500):
    """Writes what DeBERTa's repositories have in place of a tokenizer.json, and returns the size with [MASK]."""
    pieces = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences()[:300]),
        model_writer=(model := io.BytesIO()),
        vocab_size=vocab_size,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **{f"{role}_id": index for index, role in enumerate(pieces)},
        **{f"{role}_piece": piece for role, piece in pieces.items()},
    )
    (folder / "spm.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False, "vocab_type": "spm"}))
    return vocab_size + 1


def _use_qwen_shard_names(folder):
    for shard in list(folder.glob("model-*.safetensors")):
        shard.rename(folder / shard.name.replace("model-", "model.safetensors-"))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"model.safetensors-'))
