"""Hugging Face's Trainer and TRL's SFTTrainer, on samples that are tokenized already."""

import json
import time
from pathlib import Path

import datasets
import transformers

QUIET = {"output_dir": "peer", "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}


def time_steps(trainer: transformers.Trainer) -> list[dict[str, float]]:
    """Trains, and returns each step's `seconds` and its `tokens` without padding."""
    step, tokens, ends = trainer.training_step, [0], []

    def counted(model, inputs, *others, **keywords):
        tokens[-1] += int(inputs["attention_mask"].sum())
        return step(model, inputs, *others, **keywords)

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.perf_counter())

        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())
            tokens.append(0)

    trainer.training_step = counted
    trainer.add_callback(Clock())
    trainer.train()
    return [
        {"tokens": count, "seconds": end - start} for count, start, end in zip(tokens, ends, ends[1:], strict=False)
    ]


def ner(samples: str, weights: str, tokenizer: str, labels: int, **settings) -> list[dict[str, float]]:
    trainer = transformers.Trainer(
        model=transformers.AutoModelForTokenClassification.from_pretrained(weights, num_labels=labels),
        args=transformers.TrainingArguments(**QUIET, **settings),
        train_dataset=json.loads(Path(samples).read_text()),
        data_collator=transformers.DataCollatorForTokenClassification(
            transformers.AutoTokenizer.from_pretrained(tokenizer)
        ),
    )
    return time_steps(trainer)


def sft(samples: str, weights: str, tokenizer: str, **settings) -> list[dict[str, float]]:
    import trl

    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(weights, dtype="float32"),
        args=trl.SFTConfig(**QUIET, train_sampling_strategy="sequential", num_train_epochs=1, **settings),
        train_dataset=datasets.Dataset.from_list(json.loads(Path(samples).read_text())),
        processing_class=transformers.AutoTokenizer.from_pretrained(tokenizer),
    )
    return time_steps(trainer)
