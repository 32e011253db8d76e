"""Exports the names that plugins, Snakefiles and custom training loops import from Shardline.

Some types that these names take or return, such as a task's encoder and learner, are not exported here.
Snakefiles and plugins import this module, so the names that need torch are imported only when they are first used.
Start with `TaskSettings` or `Reader` to write a plugin, and with `PreparedRun` to write a training loop.
"""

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
    from workflow_lib.api.prepared_run import PreparedRun
    from workflow_lib.api.text_predictor import TextPredictor
    from workflow_lib.batching.generator import BatchGenerator, Step
    from workflow_lib.batching.web_dataset import MultiWebDataset, WebBatch, WebSample
    from workflow_lib.chat.renderer import Renderer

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


_LAZY_EXPORTS = {
    "workflow_lib.api.prepared_run": ["PreparedRun"],
    "workflow_lib.api.text_predictor": ["TextPredictor"],
    "workflow_lib.batching.generator": ["BatchGenerator", "Step"],
    "workflow_lib.batching.web_dataset": ["MultiWebDataset", "WebBatch", "WebSample"],
    "workflow_lib.chat.renderer": ["Renderer"],
}
"""Lists the names that are slow to import, by their module."""


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
