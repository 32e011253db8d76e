"""The whole public Python interface. Snakefiles and plugins import it, so torch comes only with its own names."""

import importlib
from typing import TYPE_CHECKING, Any

from workflow_lib.controller.project import SNAKEFILE
from workflow_lib.core.content import Example, LabelledText, PlainText
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.formats.base import FORMATS, Entry, Parsed, Reader, TextFileSettings
from workflow_lib.models.plugins import MODELS
from workflow_lib.scoring.accumulators import EntityScore, SeqEntityScore, get_entities
from workflow_lib.sources.text import read_lines
from workflow_lib.tasks.base import TASKS, Head, Scorer, TaskSettings

if TYPE_CHECKING:
    from workflow_lib.api.torch_exports import (
        BatchGenerator,
        MultiWebDataset,
        PreparedRun,
        Renderer,
        Step,
        TextPredictor,
        WebBatch,
        WebSample,
    )

__all__ = [
    "FORMATS",
    "MODELS",
    "SNAKEFILE",
    "TASKS",
    "BatchGenerator",
    "Conversation",
    "EntityScore",
    "Entry",
    "Example",
    "Findings",
    "Head",
    "LabelledText",
    "Message",
    "MultiWebDataset",
    "Parsed",
    "PlainText",
    "PreparedRun",
    "Reader",
    "Renderer",
    "Scorer",
    "SeqEntityScore",
    "ShardlineError",
    "Span",
    "Step",
    "TaggedText",
    "TaskSettings",
    "TextFileSettings",
    "TextPredictor",
    "WebBatch",
    "WebSample",
    "get_entities",
    "read_lines",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.torch_exports"), name)
