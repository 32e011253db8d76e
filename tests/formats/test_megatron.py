"""Tests tokenized corpora and the token cache against megatron-core."""

import numpy as np
import pytest
import torch

from tests.support.language import byte_tokenizer, rows_of, use_task
from tests.support.project import assert_agree
from workflow_lib.core.errors import ShardlineError

pytestmark = pytest.mark.filterwarnings("ignore:.*(Transformer Engine|Apex|absl)")


@pytest.fixture(scope="module")
def megatron():
    from megatron.core.datasets import indexed_dataset

    return indexed_dataset


@pytest.fixture(scope="module")
def documents():
    tokenizer = byte_tokenizer()
    return [[*tokenizer.encode(row["text"]), 0] for row in rows_of("text", "train", 73)]


def write_corpus(megatron, prefix, documents, dtype=np.uint16):
    """Writes each document as two sequences, as Megatron does when it splits documents into sentences."""
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_item(torch.tensor(document[:3]))
        builder.add_item(torch.tensor(document[3:]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


def use_corpus(project, language_models, format="megatron", **settings):
    use_task(project, "causal_lm", language_models)
    project.config["datasets"]["news"] = {"format": format, "splits": {"train": "data/corpus"}, **settings}
    return project.configure()


def test_megatron_core_reads_our_token_cache(project, language_models, megatron, documents):
    reader = use_task(project, "causal_lm", language_models).prepare().store.train_readers[0]
    dataset = megatron.IndexedDataset(str(reader.folder / "shard-000000.input_ids"))
    assert [ids.tolist() for ids in dataset[:]] == [sample.fields["input_ids"].tolist() for sample in reader]
    assert np.concatenate(dataset[:]).tolist() == [token for document in documents for token in document]


@pytest.mark.parametrize("format", ["uint16", "int32", "mmap"])
def test_a_tokenized_corpus_trains_in_place_as_its_text_does(
    make_project, language_models, megatron, documents, format
):
    text, project = use_task(make_project("text"), "causal_lm", language_models), make_project("tokens")
    prefix = project.root / "data/corpus"
    if format == "mmap":
        np.concatenate(documents).astype(np.int64).tofile(f"{prefix}.bin")
        ends = np.cumsum(list(map(len, documents)))
        np.save(f"{prefix}.npy", np.column_stack([[0, *ends[:-1]], ends]))
    else:
        write_corpus(megatron, prefix, documents, getattr(np, format))
    use_corpus(project, language_models, "mmap" if format == "mmap" else "megatron")
    assert_agree(project.prepare().train().steps(), text.prepare().train().steps())
    assert not list(project.layout.root.rglob("*.input_ids.bin"))
    assert {path.resolve() for path in project.store.root.rglob("corpus-*")} == {prefix.with_suffix(".bin")}


def test_a_divided_corpus_in_several_files_stays_in_place_and_loses_nothing(
    project, language_models, megatron, documents
):
    (project.root / "data/corpus").mkdir()
    write_corpus(megatron, project.root / "data/corpus/a", documents[:30])
    write_corpus(megatron, project.root / "data/corpus/b", documents[30:])
    use_corpus(project, language_models, divide="8,1,1", shard_samples=20, parts=2)
    metrics = project.configure(batching={"lanes": 2}).prepare().train().evaluate()["news"]
    num_scored = sum(split["tokens"] for split in metrics.values())
    assert project.store.plan.targets.sum() + num_scored == sum(len(document) - 1 for document in documents)
    read_sample, corpus_text = (
        project.store.open_sample_reader(),
        "|".join(",".join(map(str, document)) for document in documents),
    )
    for sample in map(read_sample, range(len(project.store.plan.lengths))):
        for segment in np.split(sample.fields["input_ids"], np.cumsum(sample.fields["segments"])[:-1]):
            assert ",".join(map(str, segment)) in corpus_text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda bin, idx: bin.write_bytes(bin.read_bytes()[:-8]), "corpus.bin: does not fit its index: document 73"),
        (lambda bin, idx: idx.write_bytes(idx.read_bytes()[:99]), "corpus.idx is cut short"),
        (lambda bin, idx: idx.write_bytes(b"TNTIDX" * 9), "is not Megatron's memory-mapped index"),
        (lambda bin, idx: idx.unlink(), "corpus.idx is missing"),
        (
            lambda bin, idx: bin.write_bytes(b"\xff\x7f" + bin.read_bytes()[2:]),
            "corpus.bin:1 has token ids from 0 to 32767",
        ),
    ],
)
def test_a_damaged_or_foreign_corpus_is_named(project, language_models, megatron, documents, damage, message):
    write_corpus(megatron, project.root / "data/corpus", documents)
    damage(project.root / "data/corpus.bin", project.root / "data/corpus.idx")
    with pytest.raises(ShardlineError, match=message):
        use_corpus(project, language_models).prepare()
