"""Tiny real transformers models, with weights that are the same everywhere."""

from collections import Counter
from string import ascii_lowercase, digits, punctuation

import numpy as np
import torch
import transformers

from workflow_lib.controller.project import WORKFLOW_DIR

SAMPLE = WORKFLOW_DIR / "config" / "sample"
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "max_position_embeddings": 130,
    "pad_token_id": 0,
}
FAMILIES = {
    "distilbert": {"hidden_dim": 64},
    "llama": {"num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None, "classifier_dropout": 0.0},
    "gpt2": {"bos_token_id": None, "eos_token_id": None},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
    "convbert": {"embedding_size": 32},
}


def tiny_tokenizer():
    words = Counter(line.split("\t")[0].lower() for line in (SAMPLE / "train.tsv").read_text().splitlines() if line)
    letters = ascii_lowercase + digits + punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    tokens = dict.fromkeys([*tokens, *sorted(word for word, count in words.items() if count >= 5)])
    return transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def save_tiny_model(folder, family, auto_class=transformers.AutoModel, tokenizer=None, **settings):
    tokenizer = tokenizer or tiny_tokenizer()
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), **(SIZES | FAMILIES.get(family, {}) | settings)
    )
    model, random = auto_class.from_config(config), np.random.RandomState(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:  # large enough that attention matters
                weight.copy_(torch.from_numpy(random.normal(0, 0.1, weight.shape)))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
