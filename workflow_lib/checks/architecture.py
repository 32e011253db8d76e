"""Runs a planned model on a few tokens, to show that its architecture gives the task's loss, packed or not."""

from itertools import islice

from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.batching.generator import to_device
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.modules import find_layer_list
from workflow_lib.models.packable import TESTED_TYPES
from workflow_lib.models.packing import check_packing
from workflow_lib.models.weight_sources import get_weight_source, load_weights, replace_parameters
from workflow_lib.shards.cache import INPUT_IDS
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.training.builders import ModelBuilder
from workflow_lib.training.store import RunStore

MAX_PARAMS_FOR_FULL_CHECK = 4 * 10**8
"""A larger model is checked on its first layer and a few tokens, or not at all if the tests cover its type."""
NUM_TESTED_LAYERS = 6
"""In a model whose type the tests cover, these first layers include every kind, and the others only repeat them."""
NUM_PROBE_TOKENS = 16
"""A task's check uses only token ids below this."""
MAX_PROBE_LENGTH = 128
"""The most tokens in a made-up sample, since the check runs on a CPU."""
NUM_CANDIDATES = 100
"""Packed and padded outputs are also compared on the shortest two of this many first samples."""


def check_architecture(store: RunStore, packed: bool) -> None:
    """Raises if the architecture would give the task a wrong loss, or if packing would change its outputs."""
    spec, model = store.spec, ModelBuilder.from_store(store).build(with_adapter=False).eval()
    if model.net.num_parameters() > MAX_PARAMS_FOR_FULL_CHECK:
        if spec.hf_config["model_type"] in TESTED_TYPES:
            return
        del find_layer_list(model.net)[1][1:]
        _shrink_vocabulary(model.net)
    elif spec.hf_config["model_type"] in TESTED_TYPES and not model.net.config.is_encoder_decoder:
        del find_layer_list(model.net)[1][NUM_TESTED_LAYERS:]
    load_weights(model)
    model.check_architecture(spec.weights.name)
    candidates = islice(store.train_readers[0], NUM_CANDIDATES)
    samples = sorted(candidates, key=lambda sample: len(sample.fields[INPUT_IDS]))[:2]

    def scores(packed: bool) -> Tensor:
        batch = spec.task.learner(spec.head).collate(samples, SequenceCollator(packed, spec.tokenizer.pad_id))
        output: TaskOutput = model(to_device(batch, "cpu"))
        return output.scores[0]

    if packed:
        length = min(spec.longest, MAX_PROBE_LENGTH)
        check_packing(model.net, spec.weights.name, length, spec.tokenizer.pad_id, scores)


def _shrink_vocabulary(net: PreTrainedModel) -> None:
    """Keeps only the first tokens of the embeddings and the LM head, which would take gigabytes of the login node."""
    size = net.config.get_text_config().vocab_size

    def shrink(weight: nn.Parameter) -> Tensor:
        return get_weight_source(weight).read(slice(0, NUM_PROBE_TOKENS)) if weight.shape[:1] == (size,) else weight

    replace_parameters(net, shrink)
    for module in net.modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == size:
            module.padding_idx = None
    if hasattr(net, "final_logits_bias"):  # BART's
        net.final_logits_bias = net.get_buffer("final_logits_bias")[:, :NUM_PROBE_TOKENS]
