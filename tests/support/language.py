"""Tiny language models, and a small dataset and run for every task."""

import json
import random
from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import media
from tests.support.models import SAMPLE, save_tiny_model
from tests.support.project import NO_DROPOUT, SENTENCES

END = "<|endoftext|>"
SENTINELS = [f"<extra_id_{number}>" for number in range(8)]
T5_SIZES = {"d_kv": 8, "d_ff": 64, "decoder_start_token_id": 0, "eos_token_id": 0, "num_decoder_layers": 2}


@cache
def sentences(split="train"):
    blocks = (SAMPLE / f"{split}.tsv").read_text().strip().split("\n\n")
    return list(dict.fromkeys(" ".join(line.split("\t")[0] for line in block.splitlines()) for block in blocks))


def byte_tokenizer(*specials):
    """As GPT-2's, whose padding is its end of text too."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=[END, *specials], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*sentences()[:300], *["user\nassistant\nsystem\n"] * 300], trainer)
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token=END, pad_token=END)


def save_language_models(folder):
    decoder = {"tokenizer": byte_tokenizer(), "max_position_embeddings": 512, "pad_token_id": None}
    return {
        "llama": save_tiny_model(folder / "llama", "llama", transformers.AutoModelForCausalLM, **decoder),
        "gpt2": save_tiny_model(folder / "gpt2", "gpt2", transformers.AutoModelForCausalLM, **decoder),
        "bert": save_tiny_model(folder / "bert", "bert", transformers.AutoModelForPreTraining),
        "vit": media.save_tiny_vit(folder / "vit"),
        "t5": save_tiny_model(
            folder / "t5", "t5", transformers.AutoModelForSeq2SeqLM, tokenizer=byte_tokenizer(*SENTINELS), **T5_SIZES
        ),
    }


def _turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def _conversation(text, other):
    first, second = _turns(text, " ".join(text.split()[:3])), _turns("And?", other.split()[0])
    return {"messages": first if len(text) % 2 else [*first, second[0], second[1] | {"weight": 0.5}]}


ROWS = {
    "text": lambda text, other: {"text": text if len(text) % 3 else f"{text} {other}"},
    "labels": lambda text, other: (
        {"text": text, "label": "abc"[len(text) % 3]} | ({"text_pair": other} if len(text) % 2 else {})
    ),
    "examples": lambda text, other: {"text": text, "summary": " ".join(text.split()[: 1 + len(text) % 4])},
    "conversations": _conversation,
    "preferences": lambda text, other: {"prompt": text, "chosen": text.split()[0], "rejected": f"Not {other[:9]}"},
}
T5 = {"overrides": {"dropout_rate": 0.0}}
CASES = {
    "ner": ("bert", None, {}, NO_DROPOUT["model"]),
    "causal_lm": ("llama", "text", {}, {}),
    "masked_lm": ("bert", "text", {}, NO_DROPOUT["model"]),
    "masked_lm+order": ("bert", "text", {"sentence_order": True}, NO_DROPOUT["model"]),
    "span_corruption": ("t5", "text", {}, T5),
    "seq2seq": ("t5", "examples", {"prompt": "short: {text}", "max_target_len": 16}, T5),
    "classification": ("bert", "labels", {}, NO_DROPOUT["model"]),
    "classification+decoder": ("llama", "labels", {}, {}),
    "sft": ("llama", "conversations", {}, {}),
    "dpo": ("llama", "preferences", {}, {}),
    "multimodal": ("llama", "media", {"series": {"patch": 4, "width": 16}, "graph": {"width": 16, "layers": 2}}, {}),
    "vla": ("llama", "episodes", {}, {}),
}
"""The model, what its data holds, the task's settings, and the model's settings that turn dropout off."""


def jsonl(rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def use_rows(project, splits, name="news", **settings):
    """Replaces the project's dataset."""
    paths = {split: f"data/{name}-{split}.jsonl" for split in splits}
    for split, rows in splits.items():
        project.write(paths[split], jsonl(rows))
    project.config["datasets"][name] = {"format": "jsonl", "splits": paths, **settings}
    return project.configure()


def use_images(project, samples, name="news", **settings):
    for seed, (split, count) in enumerate(samples.items()):
        media.write_images(project.root / f"data/{name}-{split}", count, seed)
    splits = {split: f"data/{name}-{split}" for split in samples}
    project.config["datasets"][name] = {"format": "images", "splits": splits, **settings}
    return project.configure()


def use_episodes(project, samples, **settings):
    for seed, (split, count) in enumerate(samples.items()):
        media.write_export(project.root / f"data/robot-{split}", [5] * (count // 4), seed)
    splits = {split: f"data/robot-{split}" for split in samples}
    project.config["datasets"]["news"] = {"format": "calvin", "splits": splits, "leaks": "warn", **settings}
    return project.configure()


def rows_of(holds, split, count):
    texts = sentences(split)
    return [ROWS[holds](text, random.Random(text).choice(texts)) for text in texts[:count]]


def use_task(project, case, language_models, samples=SENTENCES, dropout=False):
    family, holds, task, no_dropout = CASES[case]
    if holds == "media":
        use_images(project, samples)
        few = {"train": max(2, samples["train"] // 4)}
        use_rows(project, {"train": media.series_rows(few["train"])}, "series", format="time_series")
        use_rows(project, {"train": media.graph_rows(few["train"])}, "graphs", format="graph")
        use_rows(project, {"train": rows_of("conversations", "train", few["train"])}, "chats")
        project.configure(data={"datasets": ["news", "series", "graphs", "chats"]})
    elif holds == "episodes":
        use_episodes(project, samples)
    elif holds:
        use_rows(project, {split: rows_of(holds, split, count) for split, count in samples.items()})
    if holds in ("media", "episodes"):
        task = task | {"image": {"model": str(language_models["vit"]), "tokens": 4}}
    return project.configure(
        model={"name": str(language_models[family]), **({} if dropout else no_dropout)},
        task={"kind": case.partition("+")[0], **task},
        training={"epochs": None, "max_steps": 20},
        batching={"cutoff_len": 24 if case == "causal_lm" else 128},
    )
