"""Hugging Face's Trainer with its fastest settings for one GPU, on samples that are tokenized already."""

import gc
import json
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

SORTED_BATCHES = 50
"""How many batches `group_by_length` sorts together on a large dataset. On a small one it sorts fewer and pads more."""


class EpochClock(transformers.TrainerCallback):
    """Records when training begins and when each epoch ends. It waits for the device only at those moments."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def _record(self, args: transformers.TrainingArguments, *_: Any, **__: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_epoch_end = _record


def find_padding_free_attention(model_dir: str, device: str) -> str | None:
    """Returns the fastest attention that trains this model on samples joined in one row, or None if there is none."""
    config = transformers.AutoConfig.from_pretrained(model_dir, use_cache=False)
    if device == "cuda" and find_spec("flash_attn"):
        return "flash_attention_2"
    config.update({"num_hidden_layers": 1, "vocab_size": 8})
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval()
    ids, positions = torch.tensor([[1, 2, 3, 4]]), torch.tensor([[0, 1, 0, 1]])
    if not torch.allclose(model(ids, position_ids=positions)[0][:, 2:], model(ids[:, 2:])[0], atol=1e-4):
        return None  # the model does not read the samples' bounds from the positions
    has_dropout = getattr(config, "attention_probs_dropout_prob", 0) > 0
    return "flex_attention" if device == "cuda" and not has_dropout else "sdpa"


def train(device: str, batch_size: int, **settings: Any) -> dict[str, Any]:
    """Trains for two epochs, and returns each one's seconds, the GPU's peak bytes and a note on the settings.

    A step is one forward pass if that fits in memory, and otherwise is halved until it does.
    """
    passes = 1
    while True:
        try:
            seconds = _train(device, batch_size // passes, passes, **settings)
            break
        except torch.OutOfMemoryError:
            if (passes := 2 * passes) > batch_size:
                raise
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    note = f"{passes} passes a step, since fewer ran out of memory" if passes > 1 else ""
    peak = torch.cuda.max_memory_reserved() if device == "cuda" else None
    return {"epoch_seconds": seconds, "peak_memory": peak, "note": note}


def _train(
    device: str,
    micro_batch_size: int,
    passes: int,
    task: str,
    samples: str,
    model_dir: str,
    num_labels: int,
    attention: str = "sdpa",
    padding_free: bool = False,
    **settings: Any,
) -> list[float]:
    rows, on_gpu = json.loads(Path(samples).read_text()), device == "cuda"
    model, clock = _build_model(device, task, model_dir, num_labels, attention), EpochClock()
    if padding_free:
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=attention.startswith("flash"))
    else:
        collator = partial(_pad, transformers.AutoTokenizer.from_pretrained(model_dir), causal=task == "sft")
    arguments = transformers.TrainingArguments(
        output_dir="peer",
        num_train_epochs=2,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=passes,
        use_cpu=not on_gpu,
        bf16=True,
        optim="adamw_torch_fused",
        dataloader_num_workers=4 * on_gpu,
        dataloader_persistent_workers=on_gpu,
        dataloader_pin_memory=on_gpu,
        accelerator_config={"non_blocking": on_gpu},
        logging_nan_inf_filter=False,  # it reads the loss from the device in every step
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=rows, callbacks=[clock])
    # Both epochs get one order, so that the timed one has no new shape to compile or to plan attention for.
    lengths = [len(row["input_ids"]) for row in rows]
    grouped = get_length_grouped_indices(lengths, micro_batch_size * passes, SORTED_BATCHES)
    trainer._get_train_sampler = lambda *_: range(len(rows)) if padding_free else grouped
    if not (loss := trainer.train().training_loss) < float("inf"):
        raise ArithmeticError(f"The Trainer's loss is {loss}.")
    start, middle, end = clock.times
    return [middle - start, end - middle]


def _build_model(device: str, task: str, model_dir: str, num_labels: int, attention: str) -> Any:
    """Returns the model with random fp32 weights."""
    # With a cache, transformers does not look for the samples' bounds in the positions.
    config = transformers.AutoConfig.from_pretrained(model_dir, use_cache=False)
    if task == "ner":
        config.num_labels = num_labels
    auto_class = transformers.AutoModelForTokenClassification if task == "ner" else transformers.AutoModelForCausalLM
    with torch.device(device):
        return auto_class.from_config(config, attn_implementation=attention)


def _pad(tokenizer: Any, rows: list[dict[str, list[int]]], causal: bool) -> dict[str, torch.Tensor]:
    """Pads the tokens and their labels to a multiple of 8, which suits the tensor cores."""
    batch = dict(transformers.DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=8)(rows))
    if causal:  # no token sees the padding after it, and without a mask SDPA can take its flash kernel
        del batch["attention_mask"]
    return batch
