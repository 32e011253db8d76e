"""The loss of each reply's tokens, times its weight."""

from collections.abc import Sequence

from workflow_lib.batching.generator import Batch
from workflow_lib.models.rows import Rows
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.language.chat import sides_of
from workflow_lib.tasks.language.model import collate_lessons
from workflow_lib.tasks.language.replying import ChatLearner, lesson_of


class SftLearner(ChatLearner):
    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        return collate_lessons([list(map(lesson_of, sides_of(sample))) for sample in samples], rows)
