"""Plain text goes through Arrow in batches, and gives the bytes and the messages that single records give."""

import gzip
import json
from itertools import groupby
from operator import itemgetter
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.support.language import jsonl, sentences, use_rows, use_task
from workflow_lib.core.content import LabelledText, PlainText
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record
from workflow_lib.core.text_batch import TextBatch, unbatch
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.rows import reader
from workflow_lib.formats.split_reader import SplitReader
from workflow_lib.shards import inspection, text_tars
from workflow_lib.shards.inspection import InspectionOptions, inspect_shard
from workflow_lib.shards.stats import DatasetStats
from workflow_lib.shards.tars import index_path, load_shard, read_shard, write_shard
from workflow_lib.sources import text

HEAD = [{"Text": f"text {n}", "id": f"d{n}"} for n in range(4)]
GOOD = '{"Text": "fine", "id": "x"}'


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(reader, "MAX_DETECTION_RECORDS", 2)
    monkeypatch.setattr(text, "BATCH_CHARS", 200)
    monkeypatch.setattr(text_tars, "BATCH_BYTES", 3000)


def convert_both_ways(path, format_name, **options):
    """Asserts that batches and single records give the same, and returns how many records came in batches."""
    dataset = FORMATS.parse({"format": format_name, "splits": {"train": str(path)}, "shard_samples": 7, **options})
    results, num_batched = [], 0
    for method in (SplitReader.iter_shard_records, SplitReader.iter_shard_batches):
        rejects, shards = [], []
        split = SplitReader(dataset, [dataset.reader(path, path.name)], "train", rejects.append, 10**9 - 5)
        for number, group in groupby(method(split), key=itemgetter(0)):
            stream = [each for _, each in group]
            num_batched += sum(len(each) for each in stream if isinstance(each, TextBatch))
            shard = write_shard(tar := path.with_name(f"{number}.tar"), stream, "a1-")
            stats, fingerprints = DatasetStats.compute(stream, Findings())
            shards.append((shard, np.load(index_path(tar)).tolist(), stats, fingerprints.tolist()))
            assert isinstance(loaded := load_shard(path.parent, shard), TextBatch)
            assert list(loaded) == list(read_shard(path.parent, shard)) == list(unbatch(stream))
        results.append((shards, rejects, split.findings, split.notes, split.num_entries, split.num_taken))
    assert results[0] == results[1]
    return num_batched


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.lists(st.tuples(st.text(), st.text(max_size=3)), max_size=20), st.booleans())
def test_any_texts_and_ids_give_the_same_shards(tmp_path, pairs, ensure_ascii):
    rows = [*HEAD, *({"Text": words, "id": name, "meta": {"n": [1]}} for words, name in pairs)]
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f"{json.dumps(row, ensure_ascii=ensure_ascii)}\n" for row in rows))
    assert convert_both_ways(path, "jsonl") == 1 + sum(bool(words.strip()) for words, _ in pairs)


def test_arrow_and_python_agree_on_every_control_character_and_space(tmp_path):
    odd = [chr(code) for code in range(0x3100) if code < 0x100 or chr(code).isspace() or 0x2000 < code < 0x2070]
    rows = [*HEAD, *({"Text": each, "id": f"{each}a{each}"} for each in [*odd, "\ufeff", "\u180e"])]
    (path := tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert convert_both_ways(path, "jsonl") > 300


ODD_LINES = [
    "",
    "\xa0",
    f" {GOOD}\t",
    f"\ufeff{GOOD}",
    GOOD + GOOD,
    f'{GOOD} {GOOD}\n{{"Text": "on two lines", "id": "x", "meta": {{}}\n}}',
    GOOD[:-1],
    "null",
    "{}",
    "[1]",
    '{"Text": "\0", "id": "x"}',
    '{"Text": "a\tb", "id": "x"}',
    *(f'{{"Text": {value}, "id": "x"}}' for value in ("null", "1.0", "true", '["a"]', r'"\ud83d"', r'"\udc00"')),
    *(f'{{"Text": "a", "id": {value}}}' for value in ("null", "7", "7.0", '" "', r'"\udc00"', '"2020-01-01"')),
    '{"text": "a", "ID": "x"}',
    '{"Text": "a", "text": "b", "id": "x"}',
    '{"Text": "a", "Text": "b", "id": "x"}',
    '{"Text": "a", "id": "x", "score": NaN}',
    pytest.param(f'{{"Text": "a", "id": "x", "deep": {"[" * 200_000}{"]" * 200_000}}}', id="deep"),
]


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("line", ODD_LINES)
def test_an_odd_line_gives_the_same_record_or_message(tmp_path, line, on_error):
    (path := tmp_path / "a.jsonl").write_text(jsonl(HEAD) + f"{GOOD}\n" * 10 + f"{line}\n" + f"{GOOD}\r\n" * 20)
    assert convert_both_ways(path, "jsonl", on_error=on_error) >= 8


@pytest.mark.parametrize("line", ODD_LINES)
def test_so_does_an_odd_line_among_the_rows_that_decide_the_fields(tmp_path, monkeypatch, line):
    monkeypatch.setattr(reader, "MAX_DETECTION_RECORDS", 20)
    monkeypatch.setattr(reader, "MIN_BATCH_ROWS", 1)
    (path := tmp_path / "a.jsonl").write_text(jsonl(HEAD) + f"{line}\n{GOOD}\n")
    num_batched = convert_both_ways(path, "jsonl", on_error="skip")
    assert num_batched in (0, 5, 6)  # none of the rows, or all that hold a text


@pytest.mark.parametrize("ids", [range(1100), [*range(1099), 2**70], [*range(1099), True], [*range(1099), 1.5]])
def test_the_rows_that_decide_the_fields_come_in_a_batch_too(tmp_path, monkeypatch, ids):
    monkeypatch.setattr(reader, "MAX_DETECTION_RECORDS", 5000)
    rows = [{"id": name, "text": f" a,\n{n}" if n % 100 else " "} for n, name in enumerate(ids)]
    (tmp_path / "a.jsonl").write_text(jsonl(rows))
    assert convert_both_ways(tmp_path / "a.jsonl", "jsonl", shard_samples=700) == 1089 * isinstance(ids, range)
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    assert convert_both_ways(tmp_path / "a.csv", "csv", shard_samples=700) == 1089


def test_parquet_compressed_json_and_lines_of_text_come_in_batches(tmp_path):
    table = pd.DataFrame({"id": range(3000), "text": [" " if n % 100 == 99 else f"n\xb0 {n}" for n in range(3000)]})
    table.loc[2500, "text"] = None
    table.to_parquet(tmp_path / "a.parquet")
    assert convert_both_ways(tmp_path / "a.parquet", "parquet", shard_samples=700) == 990
    table[:200].to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    assert convert_both_ways(tmp_path / "a.jsonl.gz", "jsonl") == 195
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\r\n".join(table.text[:200]).encode("utf-16")))
    assert convert_both_ways(tmp_path / "a.txt.gz", "text") == 198


@pytest.mark.parametrize("name", ["text", "url"])
def test_a_repeated_column_or_undecodable_cell_of_parquet_gives_the_same(tmp_path, name):
    other = pa.array([b"a"] * 2500 + [b"b" if name == "text" else b"\xff"]).view(pa.string())
    parquet.write_table(pa.table([pa.array(["c"] * 2501), other], ["text", name]), tmp_path / "a.parquet")
    assert convert_both_ways(tmp_path / "a.parquet", "parquet", shard_samples=700) == (0 if name == "text" else 1000)


def test_group_by_sees_every_record(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(jsonl(HEAD * 5))
    dataset = FORMATS.parse({"format": "jsonl", "splits": {"train": str(path)}, "group_by": "id"})
    records = SplitReader.from_files(dataset, [(path, path.name)]).iter_shard_batches()
    assert [record.group for _, record in records] == [row["id"] for row in HEAD * 5]


def damage_bytes(old, new):
    return lambda tar: tar.write_bytes(tar.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        damage_bytes(b'"text 7"', b'""      '),
        damage_bytes(b'"text 7"', b'"text \xff"'),
        damage_bytes(b'"line":8', b'"lime":8'),
        damage_bytes(b"000000007.json", b"000000016.json"),
        damage_bytes(b"000000007.json", b"000000008.json"),
        lambda tar: tar.write_bytes(tar.read_bytes()[:7700]),
        lambda tar: tar.write_bytes(tar.read_bytes()[:10240]),
        lambda tar: tar.write_bytes(tar.read_bytes() + b"x" * 512),
        lambda tar: np.save(index_path(tar), np.load(index_path(tar))[:-1]),
        lambda tar: np.save(index_path(tar), np.load(index_path(tar))[::-1]),
        lambda tar: np.save(index_path(tar), np.load(index_path(tar)) * 1.0 + 0.5),
        lambda tar: index_path(tar).unlink(),
    ],
)
def test_a_damaged_shard_gives_the_same_errors(tmp_path, monkeypatch, damage):
    shard = write_shard(tmp_path / "a.tar", [Record(n, 0, n + 1, PlainText(f"text {n}")) for n in range(10)])
    damage(tmp_path / "a.tar")

    def inspect():
        return list(unbatch(inspect_shard(tmp_path, shard, findings := Findings(), InspectionOptions()))), findings

    in_batches = inspect()
    monkeypatch.setattr(inspection, "iter_text_batches", lambda *_: [])
    assert in_batches == inspect()
    assert in_batches[1].with_severity("error")


def test_a_shard_of_mixed_kinds_is_read_whole(tmp_path):
    records = [Record(n, 0, n, LabelledText("a", None, "b") if n == 8 else PlainText("a")) for n in range(10)]
    shard = write_shard(tmp_path / "a.tar", records)
    assert load_shard(tmp_path, shard) == records
    assert list(unbatch(inspect_shard(tmp_path, shard, Findings(), InspectionOptions()))) == records


def test_preparing_a_corpus_builds_no_record_for_each_document(project, language_models):
    use_task(project, "causal_lm", language_models)
    use_rows(project, {"train": [{"text": f"{n} {sentences()[n % 100]}"} for n in range(1000)]}).configure()
    with patch.object(Record, "__init__", autospec=True, side_effect=Record.__init__) as build:
        project.prepare()
    assert json.loads(project.layout.validation_report("news").read_text())["samples"] == 1000
    assert 0 < build.call_count < 20
