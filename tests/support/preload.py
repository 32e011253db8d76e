"""What forked test processes find imported."""

import gc
import importlib

import transformers.models.bert.modeling_bert
import transformers.models.llama.modeling_llama
import transformers.models.t5.modeling_t5  # noqa: F401

from workflow_lib.config.options import REGISTRIES
from workflow_lib.training.engines.deepspeed.native_ops import import_deepspeed
from workflow_lib.training.environment import SoftwareInfo

import_deepspeed("cpu")
importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # every engine does, and it takes seconds
for registry in REGISTRIES.values():
    registry.entries()
SoftwareInfo.collect()  # it reads every package's metadata, which each fork would do again
gc.freeze()  # as a rank does
