"""Adds an ONNX graph to a tagger's or classifier's folder, with the settings and the script that decode its outputs."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import copy_file
from workflow_lib.core.words import spell_out_patterns
from workflow_lib.inference.device_map import load_for_inference
from workflow_lib.inference.onnx import predict
from workflow_lib.inference.saved_model import SavedModel
from workflow_lib.scoring.calibration import LEAST_DOUBT
from workflow_lib.shards.cache import LETTER_CASE_IDS
from workflow_lib.tasks.classification.encode import ClassificationEncoder
from workflow_lib.tasks.ner.embeddings import embed_tokens
from workflow_lib.tasks.ner.encode import LetterCase, NerEncoder
from workflow_lib.tasks.ner.heads.biaffine import Biaffine
from workflow_lib.tasks.ner.model import HEAD_MODULE_NAME, NerLearner

GRAPH_FILE = "model.onnx"
MAX_SINGLE_FILE_BYTES = 1.5e9
"""Larger weights go into a file beside the graph, since a protobuf ends at 2 GB."""
TOLERANCE = 1e-3
"""The most that the graph's outputs may differ from torch's, relative to their size."""


class _Graph(nn.Module):
    """Maps padded token ids to a classifier's logits, or to a tagger's outputs for each token."""

    def __init__(self, net: Any, is_tagger: bool) -> None:
        super().__init__()
        self.net, self._is_tagger = net, is_tagger

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        letter_case_ids: Tensor | None = None,
    ) -> Any:
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if letter_case_ids is not None:
            inputs["inputs_embeds"] = embed_tokens(self.net, inputs.pop("input_ids"), letter_case_ids)
        inputs |= {"use_cache": False} if getattr(self.net.config, "use_cache", False) else {}
        if not self._is_tagger and hasattr(self.net, "score"):  # a decoder would find the last token by the padding id
            states = self.net.base_model(**inputs)[0]
            return self.net.score(states[torch.arange(states.shape[0]), attention_mask.sum(1) - 1])
        logits = self.net(**inputs).logits
        if isinstance(module := getattr(self.net, HEAD_MODULE_NAME, None), Biaffine):
            starts, ends = module.project(logits)
            return torch.cat([starts.flatten(-2), ends], dim=-1)
        return logits


def write_onnx(folder: Path) -> None:
    """Writes model.onnx, decoding.json and predict.py. Raises if the graph computes otherwise than the model."""
    saved = SavedModel(folder)
    net, encoder = saved.load().eval().net, saved.encoder
    load_for_inference(net, torch.float32, {torch.device("cpu"): float("inf")})
    settings: dict[str, Any] = {
        "labels": saved.head.labels,
        "cutoff_len": encoder.setup.cutoff_len,
        "pad_id": encoder.metadata.pad_id,
        "unknown_id": encoder.metadata.unknown_id,
        "calibration": saved.calibration and {**saved.calibration.scaling.model_dump(), "least_doubt": LEAST_DOUBT},
    }
    if isinstance(encoder, ClassificationEncoder):
        settings["templates"] = list(encoder.templates.values())
    else:
        settings |= _describe_tagger(saved, getattr(net, HEAD_MODULE_NAME, None))
    (folder / "decoding.json").write_text(json.dumps(settings) + "\n")
    copy_file(Path(predict.__file__), folder / "predict.py")

    has_types = "templates" in settings and getattr(net.config, "type_vocab_size", 0) > 1
    graph, cutoff_len = _Graph(net, "head" in settings).eval(), encoder.setup.cutoff_len
    example = _make_probe([7, 5], settings, has_types)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim.DYNAMIC}
    try:
        with _silence():
            program = torch.onnx.export(
                graph,
                kwargs=example,
                output_names=["outputs"],
                dynamic_shapes=dict.fromkeys(example, axes),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ShardlineError(f"torch cannot convert this model to ONNX: {cause} Export it without --onnx.") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(
        folder / GRAPH_FILE, external_data=sum(each.nbytes for each in net.parameters()) > MAX_SINGLE_FILE_BYTES
    )
    _check_graph(graph, folder, [_make_probe(each, settings, has_types) for each in ([cutoff_len, 3, 8], [4])])


def quantize(folder: Path) -> None:
    """Replaces the folder's graph by one whose matrices are int8."""
    model, weights = onnx.load(folder / GRAPH_FILE), folder / f"{GRAPH_FILE}.data"
    del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their recorded shapes
    is_large = weights.exists()
    weights.unlink(missing_ok=True)
    with _silence():  # without `reduce_range`, sums overflow on a CPU that lacks VNNI
        options = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_large}
        quantize_dynamic(model, folder / GRAPH_FILE, ["MatMul"], **options)


def _describe_tagger(saved: SavedModel, module: nn.Module | None) -> dict[str, Any]:
    encoder, learner = saved.encoder, saved.learner
    assert isinstance(encoder, NerEncoder)
    assert isinstance(learner, NerLearner)
    words, head = encoder.word_tokenizer, learner.entity_head
    if words.no_prefix_tokenizer:
        words.no_prefix_tokenizer.save(str(saved.folder / "tokenizer_no_prefix.json"))
    return {
        "head": head.config.decode_type,
        **head.config.model_dump(include={"types", "widest", "overlapping", "end_subword", "letter_case"}),
        **head.describe_decoding(module),
        "label_map": head.settings.label_map,
        "prefix_ids": encoder.prefix_ids,
        "suffix_ids": encoder.suffix_ids,
        "window_context": encoder.window_context_tokens,
        "word_prefix": words.word_prefix,
        "space_ids": sorted(words.space_token_ids),
        "joins": saved.word_rule.joins,
        "word_patterns": spell_out_patterns(),
    }


def _make_probe(lengths: list[int], settings: dict[str, Any], has_types: bool) -> dict[str, Tensor]:
    positions = torch.arange(max(lengths)).repeat(len(lengths), 1)
    mask = positions < torch.tensor(lengths)[:, None]
    probe = {"input_ids": (positions % 17 + 5).where(mask, settings["pad_id"]), "attention_mask": mask.long()}
    probe |= {LETTER_CASE_IDS: positions % len(LetterCase)} if settings.get("letter_case") else {}
    return probe | ({"token_type_ids": (positions > 2).long()} if has_types else {})


@torch.no_grad()
def _check_graph(graph: _Graph, folder: Path, probes: list[dict[str, Tensor]]) -> None:
    """Tracing may fix a length or drop a mask without an error, so the probes have other shapes than the example."""
    session = predict.Model(folder).session
    for probe in probes:
        expected = graph(**probe).numpy()
        actual = session.run(None, {name: value.numpy() for name, value in probe.items()})[0]
        rows = probe["attention_mask"].numpy() > 0 if expected.ndim == 3 else slice(None)
        if not np.abs(actual - expected)[rows].max() <= TOLERANCE * np.abs(expected[rows]).max():
            raise ShardlineError("In ONNX, this model computes other outputs than in torch. Export it without --onnx.")


@contextmanager
def _silence() -> Iterator[None]:
    """Hides the exporter's and the quantiser's advice to developers."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
