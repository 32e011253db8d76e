"""Fetches, loads and adapts transformers models and tokenizers. Tasks put their heads on these models.

Start with `settings` (the config's `model` block), `fetching` and `loading`. `weight_sources` lets each rank read
only its part of the weights. `packing` runs a model on samples that are packed into one row. `modules`, `tensor_plan`
and `pipeline_stage` find the parts of a model that the engines split, `lora` adds adapters, and `towers` adds encoders
for images, time series and graphs.
"""
