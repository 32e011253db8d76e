"""Which head a run's model has, and what each of its outputs means."""

from collections.abc import Sequence
from typing import Any

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import FrozenModel
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tagging.schemes import OUTSIDE_TAG, SCHEMES, is_tag
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.ner import DecodeType, NerSettings
from workflow_lib.tasks.ner.entity_stats import EntityStats

HEAD_CONFIG_KEY = "shardline_head"
"""In an exported model's config. A model without it is a plain transformers tagger."""
BIAFFINE_SIZE = 128


class NerHeadConfig(FrozenModel):
    decode_type: DecodeType = "linear"
    types: list[str]
    widest: int = 0
    """For `span` and `biaffine`: the most words in a training entity, and so in a predicted one."""
    overlapping: bool = False
    """For those too: whether training entities overlap, and so predicted ones may."""

    def covers(self, required: "NerHeadConfig") -> bool:
        sizes = {"widest"}
        return self.model_dump(exclude=sizes) == required.model_dump(exclude=sizes) and self.widest >= required.widest


def choose_head(settings: NerSettings, base_config: dict[str, Any], data: Sequence[CacheReader]) -> Head:
    """Keeps the base model's head where it is of the same kind, for exactly the same labels."""
    own = _read_pretrained_head(base_config)
    if not data:
        if own is None:
            labels = list((base_config.get("id2label") or {}).values())[:5]
            raise ShardlineError(
                f"The model has no trained NER head: its labels are {labels}, not tags such as B-PER. "
                "Name a trained tagger, or train this one for some steps."
            )
        return own
    shape = _required_head_config(settings, data)
    new = build_new_head(shape, settings)
    return own if own and set(own.labels) == set(new.labels) and NerHeadConfig(**own.details).covers(shape) else new


def build_new_head(head_config: NerHeadConfig, settings: NerSettings) -> Head:
    details = head_config.model_dump(exclude_defaults=True)
    return Head(labels=_output_names(head_config, settings), inherited=False, details=details)


def _read_pretrained_head(config: dict[str, Any]) -> Head | None:
    id2label = config.get("id2label") or {}
    labels = [id2label[number] for number in sorted(id2label, key=int)]
    if HEAD_CONFIG_KEY in config:
        return Head(labels=labels, inherited=True, details=config[HEAD_CONFIG_KEY])
    if labels and all(map(is_tag, labels)):
        return Head(labels=labels, inherited=True, details={"types": sorted({tag[2:] for tag in labels} - {""})})
    return None


def _required_head_config(settings: NerSettings, data: Sequence[CacheReader]) -> NerHeadConfig:
    if not (types := sorted({label for reader in data for label in reader.cache.labels})):
        raise ShardlineError("The training data holds no entity. Check the dataset's `tag_column` or `fields`.")
    surveys, head = list(map(EntityStats, data)), settings.decode_type
    for survey in surveys:
        if settings.out_of_reach == "fail" and (problem := survey.describe_unrepresentable(head)):
            raise ShardlineError(f"{problem} To train without them, set `out_of_reach: warn` in the `task` block.")
    if head in ("linear", "crf"):
        return NerHeadConfig(decode_type=head, types=types)
    widest, overlapping = max(survey.max_width for survey in surveys), any(survey.has_overlaps for survey in surveys)
    return NerHeadConfig(decode_type=head, types=types, widest=widest, overlapping=overlapping)


def _output_names(shape: NerHeadConfig, settings: NerSettings) -> list[str]:
    """Of the transformers model's classifier, which every head starts with."""
    if shape.decode_type == "span":
        return [f"{edge} of {label}" for edge in ("start", "end") for label in shape.types]
    if shape.decode_type == "biaffine":
        return [f"{edge} feature {number}" for edge in ("start", "end") for number in range(BIAFFINE_SIZE)]
    prefixes = sorted(SCHEMES[settings.scheme].prefixes)
    return [OUTSIDE_TAG, *(f"{prefix}-{label}" for label in shape.types for prefix in prefixes)]
