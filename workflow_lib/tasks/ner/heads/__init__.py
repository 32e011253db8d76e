"""The four heads. Each reads the outputs of transformers' token classifier, one row a word."""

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
