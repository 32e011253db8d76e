"""Runs a planned model on a few tokens, to show that its architecture gives the task's loss, packed or not."""

from itertools import islice

from torch import Tensor

from workflow_lib.batching.generator import to_device
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.modules import find_layer_list
from workflow_lib.models.packable import TESTED_TYPES
from workflow_lib.models.packing import check_packing
from workflow_lib.models.weight_sources import load_weights
from workflow_lib.shards.cache import INPUT_IDS
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.training.builders import ModelBuilder
from workflow_lib.training.store import RunStore

MAX_PARAMS_FOR_FULL_CHECK = 4 * 10**8
"""A larger model is checked on its first layer alone, or not at all if the tests cover its type."""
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
