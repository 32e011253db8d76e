"""Compares an export with its checkpoint, through torch and transformers alone."""

import torch
import torch.distributed.checkpoint as dcp
import transformers


def assert_export_equals(export, checkpoint):
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(export).architectures[0])
    model, problems = architecture.from_pretrained(export, output_loading_info=True)
    assert not any(problems.values())
    saved = {f"model.{name}": torch.empty_like(weight) for name, weight in model.named_parameters()}
    dcp.load(saved, checkpoint_id=checkpoint, no_dist=True)
    assert all(torch.equal(saved[f"model.{name}"], weight) for name, weight in model.named_parameters())
