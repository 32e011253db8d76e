"""The CRF beside pytorch-crf, and entity scores beside seqeval."""

import math
import sys

import torch

from benchmarks.harness import call, judge, options, take_turns
from benchmarks.tagging_work import TAGS, crf_seconds, scoring_seconds


def our_crf() -> float:
    from workflow_lib.tagging.schemes import BIO
    from workflow_lib.tagging.transitions import allowed_transitions
    from workflow_lib.tasks.ner.heads.crf import CrfTransitions, negative_log_likelihood
    from workflow_lib.tasks.ner.heads.linear_chain import LinearChainDecoder

    layer = CrfTransitions(allowed_transitions(TAGS, BIO))

    def prepare(emissions, tags):
        packed, gold, lengths = torch.cat(emissions).requires_grad_(), torch.cat(tags), list(map(len, tags))
        at_edge, rows = torch.ones(len(tags), 2, dtype=torch.bool), [each.numpy() for each in emissions]

        def step():
            negative_log_likelihood(packed, transitions := layer(packed), gold, lengths, at_edge).sum().backward()
            return LinearChainDecoder(rows, transitions.detach().numpy()).best_paths()

        return step

    return crf_seconds(prepare)


def our_scoring() -> tuple[float, float]:
    from workflow_lib.scoring.accumulators import SeqEntityScore

    def score(gold, predicted):
        (scores := SeqEntityScore()).update(gold, predicted)
        return scores.result()[0]["f1"]

    return scoring_seconds(score)


def main() -> None:
    turns, scores = options(__doc__).turns, []

    def scoring(*where: str, **arguments: bool) -> float:
        seconds, f1 = call(*where, **arguments)[0]
        scores.append(f1)
        return seconds

    contestants = {
        "CRF": lambda: call("tagging:our_crf")[0],
        "pytorch-crf": lambda: call("peers.tagging:crf", "training")[0],
        "scores": lambda: scoring("tagging:our_scoring"),
        "seqeval's F1": lambda: scoring("peers.tagging:scoring", "training", by_type=False),
        "seqeval's report": lambda: scoring("peers.tagging:scoring", "training", by_type=True),
    }
    seconds = take_turns(turns, contestants, "s")
    if not math.isclose(min(scores), max(scores)):
        sys.exit(f"The scores differ: {scores}")
    verdicts = [
        judge("CRF, over pytorch-crf", seconds["pytorch-crf"], seconds["CRF"], at_least=3),
        judge("Scoring, over seqeval's F1 alone", seconds["seqeval's F1"], seconds["scores"], at_least=5),
        judge("Scoring, over its report by type", seconds["seqeval's report"], seconds["scores"]),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
