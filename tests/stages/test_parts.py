"""A split that is encoded in parts, each of which knows only its own records, gives the cache of a single part."""

import json

import pytest

from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError
from workflow_lib.stages.jobs.tokens import EncodingSpec

RARE = "Ada\tB-AAA\nran\tO\n\n"


def in_parts(project, parts, **settings):
    return project.configure({"datasets": {"news": {"parts": parts, "shard_samples": 10, **settings}}})


def write_train(project, *texts):
    project.config["datasets"]["news"]["splits"]["train"] = "data/train"
    for number, text in enumerate(texts):
        project.write(f"data/train/{number}.tsv", text)
    return project


@pytest.mark.parametrize("settings", [{}, {"duplicates": "drop"}, {"leaks": "warn"}])
def test_entities_with_a_rare_type_leaks_and_empty_parts(make_project, settings):
    texts = [sample_text("train", 8), sample_text("train", 21, 8), sample_text("train", 12, 29), RARE]
    texts.append(sample_text("train", 2))
    projects = [write_train(make_project("whole"), "".join(texts)).configure({"datasets": {"news": settings}})]
    projects += [in_parts(write_train(make_project(str(parts)), *texts), parts, **settings) for parts in (1, 3, 12)]
    for project in projects:
        project.write("data/test.tsv", sample_text("test", 4) + sample_text("train", 3, start=9))
    whole, *others = (project.prepare().store for project in projects)
    for other in others:
        assert (other.identity, other.spec.data[0].cache.counts) == (whole.identity, whole.spec.data[0].cache.counts)
        assert [sample.key for sample in other.train_readers[0]] == [sample.key for sample in whole.train_readers[0]]
    assert len(projects[2].configure(training={"epochs": 1}).prepare().train().steps()) >= 5


def test_classes_that_each_lie_in_one_part(make_project):
    identities = set()
    for parts in (1, 3):
        project = make_project(str(parts))
        rows = ({"text": f"text {n}", "label": "cab"[n // 10]} for n in range(30))
        project.write("rows.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
        project.config["datasets"]["news"] = {"format": "jsonl", "splits": {"train": "rows.jsonl"}}
        identities.add(in_parts(project, parts).configure(task={"kind": "classification"}).prepare().store.identity)
    assert len(identities) == 1


def test_a_part_with_errors_leaves_them_for_validate_to_report(project):
    write_train(project, sample_text("train", 12), sample_text("train", 12, 12) + "a\tX-PER\n")
    snapshot = in_parts(project, 2).convert().snapshot()
    with pytest.raises(ShardlineError, match=r"train/1.tsv:\d+"):
        project.validate()
    project.execute("fetch_tokenizer", source=snapshot.config.tokenizer_source("tagger").slug)
    encoding = EncodingSpec.for_run(snapshot.config, "tagger").slug
    project.execute("encode", dataset="news", split="train", part="1", encoding=encoding)
    assert json.loads(project.layout.encoded_part("news", encoding, "train", 1).read_text())["caches"] == [None]
