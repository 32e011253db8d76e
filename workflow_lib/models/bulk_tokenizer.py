"""Tokenizes many texts with fastokens, which is several times as fast as `tokenizers` on the BPE of language models.

The model's own tokenizer decides what is right. fastokens is used only if it agrees on a probe of difficult text, and
a sample of every batch is compared too. tokenizers 1.0 is as fast, but transformers does not yet run with it.
"""

import json
import logging
from collections.abc import Sequence
from importlib import metadata
from itertools import pairwise
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError

CHECK_EVERY = 200
"""One in this many texts of a batch is also tokenized by the model's own tokenizer."""
_PROBES = (
    " Two  spaces,\ttabs\r\nand\n\n\n  lines. I'LL say it's 1234567.89 \u0664\u0662 \xbd\x1d's\xa0's ",
    "Zo\xeb e\u0301 \ufb01 \uff21 \u0130\u03a3 \u5317\u4eac \ud55c ",
    "\u0939\u093f\u0902 \U0001f469\u200d\U0001f3a8\ufeff\x85",
    "def f(x):\n        return x  # ===== http://a.b/c?d=1\n",
    " ",
    "",
)

log = logging.getLogger(__name__)


def get_fastokens_version() -> str | None:
    """Returns the installed version, or None where there is none, as on Linux for ARM."""
    return next((found.version for found in metadata.distributions(name="fastokens")), None)


class BulkTokenizer:
    """Gives the ids that `tokenizer` gives without adding special tokens, and without finding any in the text."""

    def __init__(self, tokenizer: Tokenizer, fast: Any) -> None:
        self._tokenizer, self._fast = tokenizer, fast

    @classmethod
    def load(cls, tokenizer: Tokenizer) -> Self | None:
        """Returns None, and logs why, if fastokens cannot stand in for this tokenizer."""
        if get_fastokens_version() is None:
            reason = "it is not installed"
        else:
            import fastokens

            added = [f"a {token.content} b{token.content}c" for token in tokenizer.get_added_tokens_decoder().values()]
            # fastokens lacks some post-processors and decoders, and neither is needed.
            definition = json.dumps(json.loads(tokenizer.to_str()) | {"post_processor": None, "decoder": None})
            try:
                bulk, texts = cls(tokenizer, fastokens.Tokenizer.from_json_str(definition)), [*_PROBES, *added]
                if bulk._agrees(texts, bulk._encode(texts)):
                    return bulk
                reason = "it gives other ids for this tokenizer"
            except ValueError as error:
                reason = f"it cannot run this tokenizer ({str(error)[:100]})"
        log.info("The text is tokenized without fastokens, which would be faster, since %s.", reason)
        return None

    def __call__(self, texts: Sequence[str]) -> list[Array]:
        """Returns each text's ids. Raises if those of a sampled text are not the model's own."""
        ids = self._encode(texts)
        first_not_ascii = next((index for index, text in enumerate(texts) if not text.isascii()), 0)
        sampled = [first_not_ascii, *range(0, len(texts), CHECK_EVERY)]
        if not self._agrees([texts[index] for index in sampled], [ids[index] for index in sampled]):
            problem = f"fastokens {get_fastokens_version()} gives other ids than the model's own tokenizer for a text."
            raise ShardlineError(f"{problem} Run `pip uninstall fastokens`, and the workflow tokenizes all text again.")
        return ids

    def _encode(self, texts: Sequence[str]) -> list[Array]:
        try:
            values, bounds = self._fast.encode_batch_flat(texts, add_special_tokens=False, split_special_tokens=True)
        except ValueError:  # as for a byte that the vocabulary lacks, which the model's own tokenizer leaves out
            if half := len(texts) // 2:
                return self._encode(texts[:half]) + self._encode(texts[half:])
            return [np.array(self._tokenizer.encode(texts[0], add_special_tokens=False).ids, dtype=np.int32)]
        ids = np.frombuffer(values, "<i4")
        return [ids[start:stop] for start, stop in pairwise(np.frombuffer(bounds, "<u8").tolist())]

    def _agrees(self, texts: Sequence[str], ids: Sequence[Array]) -> bool:
        expected = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return all(encoding.ids == actual.tolist() for encoding, actual in zip(expected, ids, strict=True))
