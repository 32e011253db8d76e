"""The models and data of the GPU benchmark: real architectures with random weights, and text of made-up words."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.harness import configure
from workflow_lib.config.loading import load_config
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.nested_dicts import deep_update
from workflow_lib.stages.jobs import JOB_CLASSES, JobContext, iter_dataset_jobs, iter_run_jobs

MODEL_DIR = Path("model")
TAGS = ["O"] * 20 + ["B-PER", "B-ORG", "B-LOC", "B-MISC"]
"""The tags to draw from. As in CoNLL-2003, about one word in six is in an entity."""


@dataclass(frozen=True)
class TrainingWorkload:
    """Holds the sizes of one task's model and data."""

    task: str
    title: str
    model: dict[str, Any]
    """The arguments of `AutoConfig.for_model`."""
    batch_size: int
    """The number of samples in an optimizer step."""
    steps: int
    """The number of steps in an epoch."""
    median_words: int
    cutoff_len: int

    def prepare(self, device: str, runs: dict[str, dict[str, Any]], epochs: int) -> None:
        """Writes the files and a config, and runs the stages that `train` needs. `runs` has each run's own settings."""
        config: dict[str, Any] = {"datasets": {"text": self.write_files()}, "runs": {}}
        for replica, (run, own) in enumerate(runs.items()):  # or runs that only compile differently would be one
            config["runs"][run] = {
                "model": {"name": str(MODEL_DIR), "pretrained": False},
                "task": {"kind": self.task},
                "data": {"datasets": ["text"]},
                "batching": {"global_batch_size": self.batch_size, "cutoff_len": self.cutoff_len},
                "training": {"epochs": epochs, "precision": "bf16", "compile": False, "replica": replica},
                "checkpoint": {"weights_only": True},
                "parallel": {"device": device},
            }
            deep_update(config["runs"][run], own)
        if any(run["model"]["pretrained"] for run in config["runs"].values()):  # LoRA needs stored weights
            shape = transformers.AutoConfig.from_pretrained(MODEL_DIR)
            transformers.AutoModelForCausalLM.from_config(shape, dtype="bfloat16").save_pretrained(MODEL_DIR)
        configure(config)
        snapshot = ConfigSnapshot.from_config(load_config(), DigestCache())
        jobs = [*iter_dataset_jobs(snapshot, "text"), *(job for run in runs for job in iter_run_jobs(snapshot, run))]
        for stage, wildcards in {str(job): job for job in jobs}.values():  # the runs share their first jobs
            if stage not in ("analyze", "check_model", "train", "trial", "profile", "score", "report"):
                JOB_CLASSES[stage].from_snapshot(snapshot, **wildcards).execute(JobContext(snapshot.layout))

    def write_files(self) -> dict[str, Any]:
        """Writes the model's config, its tokenizer and the data into the working folder, and returns the dataset."""
        config, random = transformers.AutoConfig.for_model(**self.model), np.random.default_rng(0)
        config.save_pretrained(MODEL_DIR)
        tokenizer, words = (_build_bert_tokenizer if self.task == "ner" else _build_chat_tokenizer)(config.vocab_size)
        tokenizer.save_pretrained(MODEL_DIR)
        sizes = random.lognormal(np.log(self.median_words), 0.6, self.batch_size * self.steps)
        sizes = sizes.clip(4, self.cutoff_len - 16).astype(int)  # room for the special tokens, so that nothing is cut
        texts = [[words[index] for index in random.integers(len(words), size=size)] for size in sizes]
        if self.task == "ner":
            rows = [{"tokens": text, "ner_tags": random.choice(TAGS, len(text)).tolist()} for text in texts]
        else:
            rows = [{"messages": _split_into_turns(text)} for text in texts]
        Path("train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return {"format": "jsonl", "splits": {"train": "train.jsonl"}}


LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
TINY = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
WORKLOADS = {
    "cuda": [
        TrainingWorkload("ner", "BERT-base NER", {"model_type": "bert"}, 256, 100, median_words=28, cutoff_len=256),
        TrainingWorkload("sft", "Llama 1B SFT", LLAMA_1B, 16, 50, median_words=380, cutoff_len=1024),
    ],
    "cpu": [
        TrainingWorkload("ner", "Tiny NER", {"model_type": "bert", **TINY}, 4, 3, median_words=8, cutoff_len=64),
        TrainingWorkload("sft", "Tiny SFT", {"model_type": "llama", **TINY}, 4, 3, median_words=16, cutoff_len=64),
    ],
}
"""The workloads for each device type."""


def _build_vocab(size: int, reserved: list[str]) -> tuple[dict[str, int], list[str]]:
    words = [f"w{number}" for number in range(size - len(reserved))]
    return {token: index for index, token in enumerate([*reserved, *words])}, words


def _build_bert_tokenizer(size: int) -> tuple[Any, list[str]]:
    vocab, words = _build_vocab(size, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    return transformers.BertTokenizer(vocab=vocab), words


def _build_chat_tokenizer(size: int) -> tuple[Any, list[str]]:
    specials = ["<pad>", "<unk>", "<|im_end|>", "<|im_start|>"]
    vocab, words = _build_vocab(size, [*specials, "user", "assistant"])
    backend = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(specials)
    return transformers.TokenizersBackend(tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>"), words


def _split_into_turns(words: list[str]) -> list[dict[str, str]]:
    """Returns a conversation whose reply has three quarters of the words."""
    prompt, reply = " ".join(words[: len(words) // 4]), " ".join(words[len(words) // 4 :])
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
