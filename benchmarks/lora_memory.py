"""Peak memory of a rank while a LoRA run of a billion parameters starts, saves, resumes and exports under FSDP2.

The model has TinyLlama's shape and random weights in bf16. The same run on a tiny model shows what the libraries take.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.harness import configure, options, scratch_project, snakemake, stages
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.training.store import RunStore

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
TINY_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
NEGLIGIBLE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TARGET = 0.6


def save_model(folder: str, sizes: dict[str, int]) -> int:
    config = transformers.LlamaConfig(vocab_size=32_000, num_attention_heads=32, num_key_value_heads=4, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = torch.randn(max(weight.numel() for weight in model.parameters())).mul(0.02).bfloat16()
    weights = {name: noise[: weight.numel()].view(weight.shape).clone() for name, weight in model.named_parameters()}
    model.save_pretrained(folder, state_dict=weights)
    return model.num_parameters()


def measure_peaks(model: str, ranks: int) -> list[int]:
    """Returns the largest process's peak in a training of two steps, and in one that resumes after the first step."""
    run = {
        "model": {"name": model, "tokenizer": TOKENIZER},
        "task": {"kind": "causal_lm"},
        "data": {"datasets": ["texts"]},
        "batching": {"global_batch_size": ranks, "cutoff_len": 16, "workers": 0},
        "training": {"max_steps": 2, "lora": {}},
        "checkpoint": {"every_steps": 1},
        "parallel": {"engine": "fsdp2", "device": "cpu", "ranks_per_node": ranks},
    }
    configure({"datasets": {"texts": {"format": "jsonl", "splits": {"train": "texts.jsonl"}}}, "runs": {"lora": run}})
    snakemake("prepare")
    first = stages()("train", run="lora")
    store = RunStore.for_run(ResultsLayout(Path("results")), "lora")
    for folder in (store.model_dir, store.checkpoint_dir(2)):
        shutil.rmtree(folder)
    resumed = stages()("train", run="lora")
    assert [segment.first_step for segment in store.latest_provenance().stretches] == [1, 2]
    return [first.peak_bytes, resumed.peak_bytes]


def main() -> None:
    ranks = options(__doc__, ranks=4).ranks
    with scratch_project():
        Path("texts.jsonl").write_text("".join(f'{{"text": "Sentence {n} of a short corpus."}}\n' for n in range(50)))
        save_model("negligible", NEGLIGIBLE)
        fp32_bytes = 4 * save_model("large", TINY_LLAMA)
        libraries, peaks = min(measure_peaks("negligible", ranks)), measure_peaks("large", ranks)
    print(f"The model takes {fp32_bytes / 1e9:.2f} GB in fp32, and the libraries {libraries / 1e9:.2f} GB.")
    for name, peak in zip(("start, save and export", "resume, save and export"), peaks, strict=True):
        print(f"{name}: {(peak - libraries) / 1e9:.2f} GB, {(peak - libraries) / fp32_bytes:.0%} of the model")
    sys.exit(max(peaks) - libraries > TARGET * fp32_bytes)


if __name__ == "__main__":
    main()
