from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as oracle
from seqeval import scheme as oracle_schemes

from workflow_lib.core.records import Span
from workflow_lib.scoring.entities import score_entities
from workflow_lib.tagging.paths import BestPath
from workflow_lib.tagging.schemes import SCHEMES
from workflow_lib.tagging.spans import spans_to_tags, tagged_text


def score(gold, predicted, scheme="BIO"):
    def text(tags):
        return tagged_text(["w"] * len(tags), tags, SCHEMES[scheme])

    return score_entities((text(left), text(right)) for left, right in zip(gold, predicted, strict=True))


def sentence_pairs(prefixes):
    tag = st.sampled_from(["O", *(f"{prefix}-{label}" for prefix in prefixes for label in ("X", "Y-Z"))])
    return st.lists(st.lists(st.tuples(tag, tag), min_size=1, max_size=10), min_size=1, max_size=4)


@pytest.mark.parametrize(("scheme", "theirs"), [("BIO", "IOB2"), ("BIOES", "IOBES"), ("BILOU", "BILOU")])
@given(data=st.data())
def test_scores_equal_seqevals(scheme, theirs, data):
    pairs = data.draw(sentence_pairs(sorted(SCHEMES[scheme].prefixes)))
    gold, predicted = ([[pair[side] for pair in sentence] for sentence in pairs] for side in (0, 1))
    modes = {"strict": {"mode": "strict", "scheme": getattr(oracle_schemes, theirs)}}
    if scheme != "BILOU":  # seqeval's lenient mode does not know L and U
        modes["lenient"] = {}
    for mode, options in modes.items():
        for name in ("precision", "recall", "f1"):
            expected = getattr(oracle, f"{name}_score")(gold, predicted, zero_division=0, **options)
            assert score(gold, predicted, scheme)[mode][name] == pytest.approx(expected)


def test_an_entity_that_opens_with_i_counts_only_leniently():
    scores = score([["B-LOC", "I-LOC", "O", "B-PER"]], [["I-LOC", "I-LOC", "O", "B-PER"]])
    assert (scores["lenient"]["f1"], round(scores["strict"]["f1"], 3)) == (1.0, 0.667)


def test_an_unclosed_bmes_entity_earns_no_strict_credit():
    gold = [["B-ORG", "M-ORG", "E-ORG"]]
    assert score(gold, [["B-ORG", "M-ORG", "M-ORG"]], "BMES")["strict"]["f1"] == 0
    assert score(gold, gold, "BMES")["strict"]["f1"] == 1


def test_a_type_that_was_only_predicted_is_listed():
    assert score([["O"]], [["B-X"]])["lenient"]["by_type"] == {
        "X": {"precision": 0, "recall": 0, "f1": 0, "support": 0}
    }


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "IO"])
def test_spans_survive_every_scheme_that_can_part_neighbours(scheme):
    spans = [Span("X", 0, 1), Span("X", 1, 4), Span("Y", 4, 6), Span("X", 7, 8)]
    text = tagged_text(["w"] * 8, spans_to_tags(spans, 8, SCHEMES[scheme]), SCHEMES[scheme])
    assert (text.spans, text.ill_formed) == (spans, [])


@pytest.mark.parametrize("name", ["IO", "BIO", "BIOS", "BIOES", "BILOU", "BMES"])
def test_the_best_path_is_the_likeliest_well_formed_one(name):
    scheme = SCHEMES[name]
    tags = ["O", *(f"{prefix}-{label}" for prefix in sorted(scheme.prefixes) for label in "XY")]
    for seed, words in enumerate([1, 2, 3, 4] * 2):
        probabilities = np.random.default_rng(seed).dirichlet(np.ones(len(tags)), words)
        paths = product(range(len(tags)), repeat=words)
        sound = [path for path in paths if not tagged_text([], [tags[tag] for tag in path], scheme).ill_formed]
        best = max(sound, key=lambda path: probabilities[range(words), path].prod())
        assert BestPath(tags, scheme)(probabilities) == list(best)
