"""Chooses the NER head of a run's model, and names each output of that head."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import FrozenModel
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.shards.cache import INPUT_IDS
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tagging.schemes import OUTSIDE_TAG, SCHEMES, is_tag
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.ner import DecodeType, NerSettings
from workflow_lib.tasks.ner.entity_stats import EntityStats

HEAD_CONFIG_KEY = "shardline_head"
"""The key of the `NerHeadConfig` in an exported model's config. A model without the key is a plain tagger."""
BIAFFINE_SIZE = 128
"""The number of features that the biaffine head has for a word as a start, and as an end."""
_SET_BY_EACH_RUN = ("has_missing_types", "letter_case", "num_suffix_tokens", "mask_id")


class NerHeadConfig(FrozenModel):
    """The kind and the sizes of an NER head. It is stored in `Head.details`."""

    decode_type: DecodeType = "linear"
    """`linear` and `crf` predict a tag for each word. `span` and `biaffine` predict entities' first and last words."""
    types: list[str]
    """The entity types, such as `PER`."""
    widest: int = 0
    """For `span` and `biaffine`, the most words in a training entity, and so in a predicted one. Otherwise 0."""
    overlapping: bool = False
    """For `span` and `biaffine`, whether training entities overlap, and so whether predicted ones may."""
    has_missing_types: bool = False
    """Whether some training datasets do not annotate all the types, so that their words may be of the others."""

    end_subword: Literal["first", "last"] = "first"
    """For `span` and `biaffine`, the token of a word whose outputs say whether an entity ends there."""
    letter_case: bool = False
    """Whether the model has embeddings of letter case, and so needs each token's."""
    num_suffix_tokens: int = 0
    """How many special tokens end a sample. It is set only where words' last tokens must be found."""
    mask_id: int = 0
    """The token that `word_dropout` puts in a word's place. It is set only with that setting."""

    def covers(self, required: "NerHeadConfig") -> bool:
        """Returns whether this head can serve as `required`: it is the same, except that it may be wider."""
        free = {"widest", *_SET_BY_EACH_RUN}
        return self.model_dump(exclude=free) == required.model_dump(exclude=free) and self.widest >= required.widest


def choose_head(
    settings: NerSettings, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata
) -> Head:
    """Returns the base model's head if it is of the right kind, with exactly the right labels, or else a new head.

    With no training data, returns the base model's head, and raises if there is none.
    """
    check_letter_case(settings, base_config)
    old = _read_pretrained_head(base_config)
    if not data:
        if old is None:
            labels = list((base_config.get("id2label") or {}).values())[:5]
            raise ShardlineError(
                f"The model has no trained NER head: its labels are {labels}, not tags such as B-PER. "
                "Name a trained tagger, or train this one for some steps."
            )
        return old
    required = _required_head_config(settings, data)
    head = build_new_head(required, settings)
    if old and set(old.labels) == set(head.labels) and NerHeadConfig(**old.details).covers(required):
        head = old
    details = {key: value for key, value in head.details.items() if key not in _SET_BY_EACH_RUN}
    # A dataset without any entity is there to give negative examples of every type.
    if settings.missing_types == "unknown" and any(0 < len(r.cache.labels) < len(required.types) for r in data):
        details["has_missing_types"] = True
    if settings.letter_case:
        details["letter_case"] = True
    if settings.word_dropout or settings.end_subword == "last":
        details["num_suffix_tokens"] = _count_suffix_tokens(data[0], tokenizer)
    if settings.word_dropout:
        details["mask_id"] = tokenizer.unknown_id if tokenizer.mask_id is None else tokenizer.mask_id
    return head.model_copy(update={"details": details})


def has_letter_case(model_config: dict[str, Any]) -> bool:
    """Returns whether the model with this config.json has embeddings of letter case."""
    return bool(model_config.get(HEAD_CONFIG_KEY, {}).get("letter_case"))


def check_letter_case(settings: NerSettings, base_config: dict[str, Any]) -> None:
    """Raises if the run would leave out the base model's embeddings of letter case, on which its layers rely."""
    if has_letter_case(base_config) and not settings.letter_case:
        raise ShardlineError("The base model was trained with each word's letter case. Set `task.letter_case: true`.")


def _count_suffix_tokens(reader: CacheReader, tokenizer: TokenizerMetadata) -> int:
    """Counts the special tokens at the end of a sample. Text gives no special token but the unknown one."""
    special = set(tokenizer.special_ids) - {tokenizer.unknown_id}
    return len(list(takewhile(special.__contains__, next(iter(reader)).fields[INPUT_IDS][::-1].tolist())))


def build_new_head(head_config: NerHeadConfig, settings: NerSettings) -> Head:
    """Describes a head that is not inherited from the base model, with the outputs that `head_config` implies."""
    details = head_config.model_dump(exclude_defaults=True)
    return Head(labels=_output_names(head_config, settings), inherited=False, details=details)


def _read_pretrained_head(config: dict[str, Any]) -> Head | None:
    id2label = config.get("id2label") or {}
    labels = [id2label[index] for index in sorted(id2label, key=int)]
    if HEAD_CONFIG_KEY in config:
        return Head(labels=labels, inherited=True, details=config[HEAD_CONFIG_KEY])
    if labels and all(map(is_tag, labels)):
        return Head(labels=labels, inherited=True, details={"types": sorted({tag[2:] for tag in labels} - {""})})
    return None


def _required_head_config(settings: NerSettings, data: Sequence[CacheReader]) -> NerHeadConfig:
    if not (types := sorted({label for reader in data for label in reader.cache.labels})):
        raise ShardlineError("The training data holds no entity. Check the dataset's `tag_column` or `fields`.")
    all_stats, head = list(map(EntityStats, data)), settings.decode_type
    for stats in all_stats:
        if settings.out_of_reach == "fail" and (problem := stats.describe_unrepresentable(head)):
            raise ShardlineError(f"{problem} To train anyway, set `out_of_reach: warn` in the `task` block.")
    if head in ("linear", "crf"):
        return NerHeadConfig(decode_type=head, types=types)
    widest, overlapping = max(stats.max_width for stats in all_stats), any(stats.has_overlaps for stats in all_stats)
    return NerHeadConfig(
        decode_type=head, types=types, widest=widest, overlapping=overlapping, end_subword=settings.end_subword
    )


def _output_names(config: NerHeadConfig, settings: NerSettings) -> list[str]:
    """Names the outputs of the transformers token classifier, on which every head is built."""
    if config.decode_type == "span":
        return [f"{edge} of {label}" for edge in ("start", "end") for label in config.types]
    if config.decode_type == "biaffine":
        return [f"{edge} feature {index}" for edge in ("start", "end") for index in range(BIAFFINE_SIZE)]
    prefixes = sorted(SCHEMES[settings.scheme].prefixes)
    return [OUTSIDE_TAG, *(f"{prefix}-{label}" for label in config.types for prefix in prefixes)]
