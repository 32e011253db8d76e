"""The names that a plugin builds on. Importing them does not import torch."""

from workflow_lib.core.content import Example, LabelledText, PlainText
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged import Span, TaggedText
from workflow_lib.formats.base import FORMATS, Entry, Parsed, Reader, TextFileSettings
from workflow_lib.formats.text import read_lines
from workflow_lib.models.plugins import MODELS
from workflow_lib.tasks.base import TASKS, Head, Scorer, TaskSettings

__all__ = [
    "FORMATS",
    "MODELS",
    "TASKS",
    "Conversation",
    "Entry",
    "Example",
    "Findings",
    "Head",
    "LabelledText",
    "Message",
    "Parsed",
    "PlainText",
    "Reader",
    "Scorer",
    "Span",
    "TaggedText",
    "TaskSettings",
    "TextFileSettings",
    "read_lines",
]
