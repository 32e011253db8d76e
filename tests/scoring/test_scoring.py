"""Entity metrics against seqeval, the resampling tests against brute force, and the public scorers."""

from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as oracle
from seqeval import scheme as oracle_schemes

from workflow_lib.api import EntityScore, SeqEntityScore, ShardlineError, get_entities
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.scoring.entities import EntityPrediction, compute_entity_metrics, match_overlaps
from workflow_lib.scoring.entity_errors import analyze_entity_errors
from workflow_lib.scoring.resampling import bootstrap_f1_interval, paired_permutation_test
from workflow_lib.tagging.schemes import SCHEMES
from workflow_lib.tagging.spans import build_tagged_text, spans_to_tags
from workflow_lib.tagging.transitions import allowed_transitions
from workflow_lib.tasks.ner.heads.linear_chain import LinearChainDecoder


def score(gold, predicted, scheme="BIO"):
    def text(tags):
        return build_tagged_text(["w"] * len(tags), tags, SCHEMES[scheme])

    pairs = enumerate(zip(gold, predicted, strict=True))
    return compute_entity_metrics(
        EntityPrediction(Record(number, 0, 1, text(left)), text(right)) for number, (left, right) in pairs
    )


def sentence_pairs(prefixes):
    tag = st.sampled_from(["O", *(f"{prefix}-{label}" for prefix in prefixes for label in ("X", "Y-Z"))])
    return st.lists(st.lists(st.tuples(tag, tag), min_size=1, max_size=10), min_size=1, max_size=4)


@pytest.mark.parametrize(("scheme", "seqeval_scheme"), [("BIO", "IOB2"), ("BIOES", "IOBES"), ("BILOU", "BILOU")])
@given(data=st.data())
def test_scores_equal_seqevals(scheme, seqeval_scheme, data):
    pairs = data.draw(sentence_pairs(sorted(SCHEMES[scheme].prefixes)))
    gold, predicted = ([[pair[side] for pair in sentence] for sentence in pairs] for side in (0, 1))
    modes = {"strict": {"mode": "strict", "scheme": getattr(oracle_schemes, seqeval_scheme)}}
    if scheme != "BILOU":  # seqeval's lenient mode does not know L and U
        modes["lenient"] = {}
    scores = score(gold, predicted, scheme)
    for (mode, options), name in product(modes.items(), ("precision", "recall", "f1")):
        actual = scores[mode]
        expected = partial(getattr(oracle, f"{name}_score"), gold, predicted, zero_division=0, **options)
        assert actual[name] == pytest.approx(expected())
        if actual["by_type"]:
            assert [row[name] for row in actual["by_type"].values()] == pytest.approx(list(expected(average=None)))
            assert actual["macro"][name] == pytest.approx(expected(average="macro"))


def test_an_entity_that_opens_with_i_counts_only_leniently():
    scores = score([["B-LOC", "I-LOC", "O", "B-PER"]], [["I-LOC", "I-LOC", "O", "B-PER"]])
    assert (scores["lenient"]["f1"], round(scores["strict"]["f1"], 3)) == (1.0, 0.667)


def test_an_unclosed_bmes_entity_earns_no_strict_credit():
    gold = [["B-ORG", "M-ORG", "E-ORG"]]
    assert score(gold, [["B-ORG", "M-ORG", "M-ORG"]], "BMES")["strict"]["f1"] == 0
    assert score(gold, gold, "BMES")["strict"]["f1"] == 1
    converted = [spans_to_tags(build_tagged_text([], gold[0], SCHEMES["BMES"]).spans, 3, SCHEMES["BIOES"])]
    assert score(converted, converted, "BIOES") == score(gold, gold, "BMES")


def test_a_type_that_was_only_predicted_is_listed():
    assert score([["O"]], [["B-X"]])["lenient"]["by_type"] == {
        "X": {"precision": 0, "recall": 0, "f1": 0, "support": 0}
    }


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "IO"])
def test_spans_survive_every_scheme_that_can_part_neighbours(scheme):
    spans = [Span("X", 0, 1), Span("X", 1, 4), Span("Y", 4, 6), Span("X", 7, 8)]
    text = build_tagged_text(["w"] * 8, spans_to_tags(spans, 8, SCHEMES[scheme]), SCHEMES[scheme])
    assert (text.spans, text.ill_formed) == (spans, [])


@pytest.mark.parametrize("name", ["IO", "BIO", "BIOS", "BIOES", "BILOU", "BMES"])
def test_the_best_path_is_the_likeliest_well_formed_one(name):
    scheme = SCHEMES[name]
    tags = ["O", *(f"{prefix}-{label}" for prefix in sorted(scheme.prefixes) for label in "XY")]
    for seed, words in enumerate([1, 2, 3, 4] * 2):
        probabilities = np.random.default_rng(seed).dirichlet(np.ones(len(tags)), words)
        paths = product(range(len(tags)), repeat=words)
        well_formed = [
            path for path in paths if not build_tagged_text([], [tags[tag] for tag in path], scheme).ill_formed
        ]
        best = max(well_formed, key=lambda path: probabilities[range(words), path].prod())
        decoder = LinearChainDecoder([np.log(probabilities)], np.where(allowed_transitions(tags, scheme), 0, -np.inf))
        assert decoder.best_paths() == [list(best)]


SPANS = st.sets(
    st.builds(
        lambda *at: Span(at[0], at[1], at[1] + at[2]), st.sampled_from("XY"), st.integers(0, 6), st.integers(1, 4)
    ),
    max_size=4,
)


@given(SPANS, SPANS)
def test_overlap_pairs_as_many_as_can_be_paired(gold, predicted):
    def paired(order):
        return sum(
            bool(other) and span.label == other.label and span.overlaps(other)
            for span, other in zip(gold, order, strict=True)
        )

    most = max(map(paired, permutations([*predicted, *[None] * (4 - len(predicted))], len(gold))))
    assert len(match_overlaps(gold, predicted)) == most


def test_the_interval_is_a_plain_bootstraps_and_widens_with_groups():
    rng = np.random.default_rng(0)
    correct = rng.binomial(3, np.repeat(rng.uniform(0.3, 1, 30), 10))
    units = np.stack([correct, np.full(300, 6)], axis=1)
    plain = correct[rng.integers(300, size=(20_000, 300))].mean(axis=1) / 3
    low, high = bootstrap_f1_interval(units.tolist())
    assert [low, high] == pytest.approx(np.quantile(plain, [0.025, 0.975]), abs=0.003)
    assert bootstrap_f1_interval(units[::-1].tolist()) == [low, high]
    assert np.ptp(bootstrap_f1_interval(units.reshape(30, 10, 2).sum(axis=1).tolist())) > 1.5 * (high - low)
    assert bootstrap_f1_interval([[1, 2]]) is None


def test_the_paired_test_equals_trying_every_swap():
    units_a = [[2, 4], [1, 3], [1, 2], [3, 6], [0, 1], [2, 5], [1, 2]]
    units_b = [[1, 4], [1, 2], [0, 2], [1, 5], [0, 2], [2, 4], [0, 1]]

    def difference(swaps):
        left, right = np.array(
            [pair[::-1] if swap else pair for *pair, swap in zip(units_a, units_b, swaps, strict=True)]
        ).sum(axis=0)
        return 2 * left[0] / left[1] - 2 * right[0] / right[1]

    differences = np.array(list(map(difference, product([0, 1], repeat=7))))
    test = paired_permutation_test(units_a, units_b)
    assert test.difference == pytest.approx(differences[0])
    assert test.p_value == pytest.approx((np.abs(differences) >= differences[0] - 1e-12).mean(), abs=0.015)
    identical = paired_permutation_test(units_a, units_a)
    assert (identical.p_value, identical.interval) == (1, [0, 0])


def test_each_error_gets_one_kind_and_its_place_in_the_sentence():
    words = ["Ana", "left", "Port", "Elm", "for", "Oslo", "with", "Bo", "today"]
    gold = TaggedText(words, [Span("PER", 0, 1), Span("LOC", 2, 4), Span("LOC", 5, 6), Span("PER", 7, 8)], [])
    predicted = TaggedText(words, [Span("PER", 0, 1), Span("LOC", 3, 4), Span("ORG", 5, 6), Span("PER", 8, 9)], [])
    trained = TaggedText(["ANA", "Oslo"], [Span("PER", 0, 1), Span("LOC", 1, 2)], [])
    analysis = analyze_entity_errors([EntityPrediction(Record(0, 0, 7, gold), predicted)], [trained])
    assert set(analysis["kinds"].values()) == {1}
    assert analysis["confusion"]["LOC"] == {"LOC": 1, "ORG": 1, "PER": 0, "": 0}
    assert (analysis["confusion"]["PER"][""], analysis["confusion"][""]["PER"]) == (1, 1)
    assert [(row["f1"], row["support"]) for row in analysis["novelty"].values()] == [(0.5, 2), (0, 2)]
    (example,) = analysis["examples"]["wrong boundary"]
    assert (example["line"], example["gold"]["before"], example["gold"]["text"], example["predicted"]["text"]) == (
        7,
        "Ana left ",
        "Port Elm",
        "Elm",
    )


@pytest.mark.parametrize(
    ("tags", "options", "entities"),
    [
        ("B-X I-X O", {}, [["X", 0, 1]]),
        ("S-X B-X E-X E-X", {"markup": "bioes"}, [["X", 0, 0], ["X", 1, 2], ["X", 3, 3]]),
        ("B-X I-Y", {"markup": "bios"}, [["X", 0, 0], ["Y", 1, 1]]),
        ("B-X I-Y I-X", {"markup": "bio", "strict": True}, [["X", 0, 0]]),
        ("B-FILM-NAME M-FILM-NAME E-FILM-NAME", {"markup": "bioes", "middle_prefix": "M-"}, [["FILM-NAME", 0, 2]]),
    ],
)
def test_get_entities_loses_no_entity_and_bridges_no_type(tags, options, entities):
    assert get_entities(tags.split(), **options) == entities


def test_the_public_scorers_take_ids_and_refuse_what_they_would_misread():
    scorer = SeqEntityScore({"0": "O", "1": "B-X", "2": "I-X", "3": "B-Y"})
    scorer.update(np.array([[1, 2, 0], [1, 0, 0]]), np.array([[1, 2, 3], [0, 0, 0]]))
    overall, by_type = scorer.result()
    assert (overall, list(by_type)) == ({"precision": 0.5, "recall": 0.5, "f1": 0.5, "support": 2}, ["X", "Y"])
    scorer.reset()
    assert scorer.result()[1] == {}
    (spans := EntityScore()).update([("X", 0, 1)], [["X", 0, 1], ["X", 0, 1]])
    assert spans.result()[0]["f1"] == 1
    for call, message in [
        (partial(get_entities, ["O", "S-X"], markup="bio"), "Position 1: 'S-X' is not a BIO tag"),
        (partial(get_entities, [0, -100], ["O"]), "Position 1: the id -100"),
        (partial(scorer.update, [[0]], [[0, 0]]), "lengths"),
    ]:
        with pytest.raises(ShardlineError, match=message):
            call()


@given(st.data(), st.sampled_from(["IOB1", "BIO", "BIOES", "BILOU", "BMES"]), st.booleans())
def test_a_batch_of_sequences_scores_as_its_sentences_do_one_by_one(data, scheme, strict):
    tags = st.sampled_from(
        ["O", *(f"{prefix}-{label}" for prefix in sorted(SCHEMES[scheme].prefixes) for label in "XY")]
    )
    sentences = data.draw(st.lists(st.lists(st.tuples(tags, tags), max_size=6), max_size=5))
    sides = [[[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1)]
    (batched := SeqEntityScore(markup=scheme, strict=strict)).update(*sides)
    one_by_one = EntityScore()
    for pair in zip(*sides, strict=True):
        texts = (build_tagged_text([], sequence, SCHEMES[scheme]) for sequence in pair)
        one_by_one.update(*(set(text.spans) - set(text.ill_formed if strict else ()) for text in texts))
    assert batched.result() == one_by_one.result()
