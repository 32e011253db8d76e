"""The public names that are slow to import."""

from workflow_lib.api.prepared_run import PreparedRun
from workflow_lib.api.text_predictor import TextPredictor
from workflow_lib.batching.generator import BatchGenerator, Step
from workflow_lib.batching.web_dataset import MultiWebDataset, WebBatch, WebSample
from workflow_lib.chat.renderer import Renderer

__all__ = [
    "BatchGenerator",
    "MultiWebDataset",
    "PreparedRun",
    "Renderer",
    "Step",
    "TextPredictor",
    "WebBatch",
    "WebSample",
]
