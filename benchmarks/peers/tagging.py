"""pytorch-crf and seqeval."""

from seqeval.metrics import classification_report, f1_score
from torch.nn.utils.rnn import pad_sequence
from torchcrf import CRF

from benchmarks.tagging_work import TAGS, crf_seconds, scoring_seconds


def crf() -> float:
    layer = CRF(len(TAGS))

    def prepare(emissions, tags):
        padded, gold = pad_sequence(emissions).requires_grad_(), pad_sequence(tags, padding_value=-1)
        mask, gold = gold >= 0, gold.clamp(min=0)

        def step():
            (-layer(padded, gold, mask)).backward()
            return layer.decode(padded.detach(), mask)

        return step

    return crf_seconds(prepare)


def scoring(by_type: bool) -> tuple[float, float]:
    def report(gold, predicted):
        return classification_report(gold, predicted, output_dict=True)["micro avg"]["f1-score"]

    return scoring_seconds(report if by_type else f1_score)
