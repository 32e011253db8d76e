"""The loss of each reply's tokens, times its weight."""

from collections.abc import Sequence

from workflow_lib.batching.generator import Batch
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.language.chat_encoder import split_conversations
from workflow_lib.tasks.language.chat_learner import ChatLearner, to_labelled_sequence
from workflow_lib.tasks.language.model import collate_labelled_sequences


class SftLearner(ChatLearner):
    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        return collate_labelled_sequences(
            [list(map(to_labelled_sequence, split_conversations(sample))) for sample in samples], rows
        )
