"""Holds the four NER heads. Each reads the outputs of a transformers token classifier, one row for each word.

Start with `base.NerHead`, and then `linear`, which is the simplest head.
"""

from workflow_lib.tasks.ner import DecodeType
from workflow_lib.tasks.ner.heads.base import NerHead
from workflow_lib.tasks.ner.heads.biaffine import BiaffineHead
from workflow_lib.tasks.ner.heads.crf import CrfHead
from workflow_lib.tasks.ner.heads.linear import LinearHead
from workflow_lib.tasks.ner.heads.span import SpanHead

NER_HEADS: dict[DecodeType, type[NerHead]] = {
    "linear": LinearHead,
    "crf": CrfHead,
    "span": SpanHead,
    "biaffine": BiaffineHead,
}
"""The head class for each value of `task.decode_type`."""
