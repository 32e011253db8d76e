"""Tests the vote among a document's occurrences of the same words."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project import sample_text
from workflow_lib.core.tagged_text import Span, are_disjoint
from workflow_lib.inference.onnx import predict
from workflow_lib.tagging.spans import tags_to_spans
from workflow_lib.tasks.ner.predictions import NerPrediction
from workflow_lib.tasks.ner.voting import vote

ABSENT, PER, LOC = {}, {Span("PER", 0, 1): 0.9}, {Span("LOC", 0, 1): 0.6}
LONGER = {Span("ORG", 0, 2): 0.5}


@pytest.mark.parametrize(
    ("found", "documents", "window", "expected"),
    [
        ([PER, ABSENT, PER], "aaa", 1, [PER, {Span("PER", 0, 1): 0.6}, PER]),
        ([ABSENT, PER, ABSENT], "aaa", 1, [ABSENT] * 3),
        ([PER, LOC, PER], "aaa", 1, [PER, {Span("PER", 0, 1): 0.6}, PER]),
        ([PER, ABSENT], "aa", 5, [PER, ABSENT]),
        ([PER, PER, ABSENT], "aaa", 1, [PER, PER, ABSENT]),
        ([PER, PER, ABSENT], "aab", 5, [PER, PER, ABSENT]),
        ([PER, PER, ABSENT], [None] * 3, 5, [PER, PER, ABSENT]),
        ([PER, LONGER, PER], "aaa", 5, [PER, LONGER, PER]),
    ],
    ids=["adds", "drops", "renames", "a tie", "too far", "another document", "no document", "inside a longer one"],
)
def test_the_majority_of_nearby_occurrences_decides(found, documents, window, expected):
    records = [
        (document, ["Kim", "left"], NerPrediction(each)) for document, each in zip(documents, found, strict=True)
    ]
    assert [each.confidences for each in vote(records, window)] == list(map(pytest.approx, expected))


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["O", "O", "B-X", "I-X", "B-Y"])), max_size=14))
def test_flat_entities_stay_flat_and_the_onnx_script_votes_alike(tagged):
    words, spans = tuple(word for word, _ in tagged), tags_to_spans([tag for _, tag in tagged])
    (voted,) = vote([(None, words, NerPrediction(dict.fromkeys(spans, 0.5)))], 0)
    assert are_disjoint(voted.confidences)
    in_script = predict.vote(words, {(start, end, label): 0.5 for label, start, end in spans})
    assert {Span(label, start, end): value for (start, end, label), value in in_script.items()} == voted.confidences


def test_a_held_out_split_and_a_file_get_the_same_vote_from_the_same_training(project, shardline):
    def read_entities():
        rows = map(json.loads, project.files.predictions("news", "test").read_text().splitlines())
        return [[(span["label"], span["text"]) for span in row["spans"]] for row in rows]

    project.write("data/test.tsv", sample_text("test", 100))
    project.configure(training={"epochs": 8, "head_learning_rate": 3e-2}).prepare().train().evaluate()
    identity, alone = project.store.identity, read_entities()
    project.configure(task={"vote_window": 50}).prepare().train().evaluate()
    printed = shardline("predict", project.files.model, "--file", project.root / "data/test.tsv", "--json").out
    answers = [
        [(each["label"], each["text"]) for each in json.loads(line)["entities"]] for line in printed.splitlines()
    ]
    assert answers == read_entities() != alone
    assert project.store.identity == identity
