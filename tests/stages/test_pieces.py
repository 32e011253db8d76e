"""A split is converted, validated and encoded by pieces, and only new pieces cost anything."""

import contextlib
import gzip
import json
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.language import jsonl, sentences
from workflow_lib.config import pieces, raw_inputs, snapshot
from workflow_lib.config.raw_inputs import RawInput
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.rows import reader
from workflow_lib.shards.tars import read_split
from workflow_lib.shards.validation import validate_shards
from workflow_lib.sources import spans
from workflow_lib.sources.text import read_lines
from workflow_lib.stages import convert, encode, validate


def rows(start, stop):
    return [{"text": f"{n} {sentences()[n % 100]}", "label": "ab"[n % 2]} for n in range(start, stop)]


def use_folder(project, files, **settings):
    for name, content in files.items():
        project.write(f"web/{name}", content)
    project.config["datasets"]["news"] = {"splits": {"train": "web"}, "shard_samples": 10, **settings}
    return project.configure(task={"kind": "classification"})


@pytest.fixture(autouse=True)
def _short_head(monkeypatch):
    monkeypatch.setattr(reader, "MAX_DETECTION_RECORDS", 5)


@pytest.fixture
def count_work(monkeypatch):
    """Returns a function that prepares a project, and says how many shards it wrote, validated and encoded."""
    calls = [(convert, "write_shard"), (validate, "compute_shard_stats"), (encode, "write_chunks")]
    for module, name in calls:
        monkeypatch.setattr(module, name, Mock(wraps=getattr(module, name)))

    def count(project):
        before = [getattr(*call).call_count for call in calls]
        project.prepare()
        return [getattr(*call).call_count - earlier for call, earlier in zip(calls, before, strict=True)]

    return count


def list_files(project):
    folders = (project.layout.root / name for name in ("datasets", "tokens"))
    bulk = (path for folder in folders for path in folder.rglob("*") if path.suffix in (".tar", ".npy", ".bin", ".idx"))
    return {path.relative_to(project.root): path.read_bytes() for path in bulk}


CHANGES = {
    "a file that sorts first": ({"a.jsonl": jsonl(rows(200, 207))}, 1),
    "a file in the middle, with a new label": ({"c.jsonl": jsonl([{"text": "Ada ran", "label": "A"}])}, 1),
    "an append": ({"b.jsonl": jsonl(rows(0, 35) + rows(200, 210))}, 2),
    "an edited line": ({"d.jsonl": jsonl(rows(40, 75)).replace('"62 ', '"26 ')}, 1),
    "a file that has shrunk": ({"b.jsonl": jsonl(rows(0, 20))}, 0),
    "a copy of a file": ({"e.jsonl": jsonl(rows(0, 35))}, 4),
}


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_costs_only_its_own_pieces_and_leaves_what_a_clean_build_does(make_project, count_work, change, parts):
    files, (changed, cost) = {"b.jsonl": jsonl(rows(0, 35)), "d.jsonl": jsonl(rows(40, 75))}, CHANGES[change]
    project = use_folder(make_project("grown"), files, parts=parts)
    assert count_work(project) == [8] * 3
    assert count_work(use_folder(project, changed, parts=parts)) == [cost] * 3
    clean = use_folder(make_project("clean"), files | changed, parts=2).prepare()
    assert (project.store.identity, list_files(project)) == (clean.store.identity, list_files(clean))


def test_a_small_file_before_a_large_one_costs_only_itself(project, count_work):
    use_folder(project, {"b.jsonl": jsonl(rows(0, 100))}).prepare()
    assert count_work(use_folder(project, {"a.jsonl": jsonl(rows(100, 102))})) == [1] * 3


def test_samples_keep_their_file_line_and_position(project, shardline):
    files = {"a.jsonl": jsonl(rows(0, 12)) + "\n\n" + jsonl(rows(12, 25)), "b.jsonl": jsonl(rows(25, 50) + rows(0, 1))}
    use_folder(project, files, parts=3, duplicates="drop").configure(training={"epochs": 1}).prepare().train()
    samples, folder = list(project.store.train_readers[0]), project.layout.shards_dir("news", "train")
    assert [sample.key for sample in samples] == [f"news/train/{n:09d}" for n in range(50)]
    for number, (sample, record) in enumerate(zip(samples, read_split(folder), strict=False)):
        name, line = sample.source.split(":")
        assert json.loads(files[Path(name).name].splitlines()[int(line) - 1])["text"] == record.content.text
        assert (record.index, record.file_index, record.line) == (number, int(number >= 25), int(line))
    with contextlib.chdir(project.root):
        assert len(shardline("audit", "tagger", "--sample", "web/b.jsonl:23", "--json").json["steps"]) == 1
    (warning,) = validate_shards(folder).warnings
    assert str(warning).startswith("web/b.jsonl:26: same text as web/a.jsonl:1 ")
    keys = [name for tar in folder.glob("*.tar") for name in tarfile.open(tar).getnames()]  # noqa: SIM115
    assert len(set(keys)) == len(keys) == 51


def read_back(project):
    records = read_split(project.convert().layout.shards_dir("news", "train"))
    return [(record.index, record.line, record.content) for record in records]


PRODIGY = [{"text": f"Ada {n}", "spans": [], "answer": "accept", "_input_hash": n % 20} for n in range(30)]
WRITERS = {
    "crlf.jsonl": lambda path: path.write_text("\ufeff" + jsonl(rows(0, 35)).replace("\n", "\r\n").rstrip()),
    "cr.jsonl": lambda path: path.write_text(jsonl(rows(0, 25)) + jsonl(rows(25, 35)).replace("\n", "\r")),
    "utf16.jsonl": lambda path: path.write_text(jsonl(rows(0, 35)), "utf-16"),
    "blank.jsonl": lambda path: path.write_text("\n" * 25 + jsonl(rows(0, 9)) + "{}\n" * 25 + jsonl(rows(9, 35))),
    "rows.jsonl.gz": lambda path: path.write_bytes(gzip.compress(jsonl(rows(0, 500)).encode())),
    "array.json": lambda path: path.write_text(json.dumps(rows(0, 35), indent=1)),
    "prodigy.jsonl": lambda path: path.write_text(jsonl(PRODIGY)),
    "lines.txt": lambda path: path.write_text("\n\n".join(sentences()[:35])),
    "groups.parquet": lambda path: pd.DataFrame(rows(0, 35)).to_parquet(path, row_group_size=4),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_same_records_in_pieces_as_whole(make_project, name):
    whole, cut = (use_folder(make_project(str(size)), {}, shard_samples=size, parts=2) for size in (9999, 10))
    for project in (whole, cut):
        WRITERS[name](project.write(f"web/{name}", ""))
    assert read_back(cut) == read_back(whole) != []
    notes = (json.loads(each.layout.manifest("news", "train").read_text())["notes"] for each in (whole, cut))
    assert next(notes) == next(notes)
    is_cut = len(cut.snapshot().pieces["news", "train"]) > 1
    assert is_cut == (name.partition(".")[0] in ("crlf", "blank", "prodigy", "lines", "groups"))


def test_a_second_file_leaves_an_only_files_pieces_as_they_are(project, count_work):
    count_work(use_folder(project, {"b.jsonl": jsonl(rows(0, 40))}))
    assert count_work(use_folder(project, {"a.jsonl": jsonl(rows(40, 70))})) == [3] * 3


def test_more_row_groups_cost_only_the_tail(project, count_work):
    # The last piece ends with the file's footer, so it is converted again, to the same shard as before.
    for count, costs in ((40, [4, 4, 4]), (50, [2, 2, 1])):
        pd.DataFrame(rows(0, count)).to_parquet(project.write("web/rows.parquet", ""), row_group_size=10)
        assert count_work(use_folder(project, {})) == costs


def test_a_change_to_the_rows_that_decide_the_layout_converts_every_piece(project):
    unlabelled = [{"text": row["text"]} for row in rows(0, 30)]
    use_folder(project, {"a.jsonl": jsonl(unlabelled[:8] + rows(8, 30))}, shard_samples=2)
    assert {content.kind for *_, content in read_back(project)} == {"text"}
    project.write("web/a.jsonl", jsonl([*unlabelled[:2], *rows(2, 30)]))
    assert {content.kind for *_, content in read_back(project)} == {"labelled_text"}


def test_a_bad_line_is_named_by_its_line_in_the_file(project):
    use_folder(project, {"a.jsonl": jsonl(rows(0, 27)) + "{oops\n" + jsonl(rows(27, 35))}, parts=3).convert()
    with pytest.raises(ShardlineError, match=r"web/a.jsonl:28: is not JSON"):
        project.validate()


def test_a_file_that_changes_under_a_job_is_not_kept(project, monkeypatch):
    monkeypatch.setattr(raw_inputs, "MIN_CACHEABLE_AGE_SECONDS", -1)
    frozen, text = use_folder(project, {"a.jsonl": jsonl(rows(0, 35))}).snapshot(), jsonl(rows(0, 35))
    project.write("web/a.jsonl", text.replace('"3 ', '"4 '))
    with pytest.raises(ShardlineError, match="has changed since the workflow started"):
        project.execute("convert", frozen, dataset="news", split="train", part="0")
    project.write("web/a.jsonl", text)
    assert read_back(project)[3][2].text.startswith("3 ")


def test_parts_read_only_their_own_bytes(project, monkeypatch):
    monkeypatch.setattr(raw_inputs, "MIN_CACHEABLE_AGE_SECONDS", -1)
    text = jsonl({"text": "a", "unused": f"{n}" * 50_000} for n in range(100, 260))
    use_folder(project, {"a.jsonl": text}, parts=4, format="jsonl").convert()  # so that all is imported
    before = psutil.Process().io_counters().read_chars
    frozen = project.configure({"datasets": {"news": {"shard_samples": 20}}}).snapshot()
    for part in range(4):
        project.execute("convert", frozen, dataset="news", split="train", part=str(part))
    assert 2 < (psutil.Process().io_counters().read_chars - before) / len(text) < 2.3


def test_many_small_files_share_pieces_and_pairs_stay_together(monkeypatch):
    monkeypatch.setattr(pieces, "SMALL_FILE_BYTES", 1000)

    def list_groups(stems):
        names = sorted(f"{stem}.{suffix}" for stem in stems for suffix in ("ann", "txt"))
        found = pieces.list_pieces([RawInput(name=name, sha256=name, size=50) for name in names])
        return {piece.name: [file.name for file in piece.files] for piece in found}

    before, after = list_groups(range(500)), list_groups([*range(500), "250.b"])
    assert 25 < len(before) < 100
    assert len(after.keys() - before.keys()) == 1
    assert all({name[:-3] + "ann", name[:-3] + "txt"} <= set(group) for group in after.values() for name in group)


@given(
    st.lists(st.sampled_from(["a", "é", "\n", "\n", "\r\n", "b" * 9]), max_size=40),
    st.integers(1, 5),
    st.integers(1, 9),
)
def test_spans_hold_each_line_once(tmp_path_factory, parts, lines_per_span, block_bytes):
    (path := tmp_path_factory.getbasetemp() / "lines").write_bytes("".join(parts).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spans, "MAX_SPAN_BYTES", 20)
        _, expected = spans.cut_file(path, lines_per_span)
        patch.setattr(spans, "_BLOCK_BYTES", block_bytes)
        assert spans.cut_file(path, lines_per_span)[1] == expected
    whole = list(read_lines(path, "", "utf-8"))
    assert expected or len(whole) <= lines_per_span
    assert [line for span in expected or [None] for line in read_lines(path, "", "utf-8", span)] == whole
    assert all(0 < span.num_lines <= lines_per_span for span in expected)


def test_text_that_the_first_release_packed_across_files_is_not_trained_again(project, language_models, monkeypatch):
    use_folder(project, {"a.jsonl": jsonl(rows(0, 15)), "b.jsonl": jsonl(rows(15, 32))}, holds="text")
    project.configure(model={"name": str(language_models["llama"])}, task={"kind": "causal_lm"})
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "list_pieces", lambda files, _: [pieces.Piece("all", tuple(files), "")])
        earlier = project.prepare().train().store
    assert project.prepare().store.identity != earlier.identity
    spec = json.loads(earlier.spec_path.read_text())
    spec["data"][0]["cache"]["format_version"] = 1
    earlier.spec_path.write_text(json.dumps(spec))
    assert project.prepare().store.identity == earlier.identity
    assert project.configure(batching={"cutoff_len": 100}).prepare().store.spec.data[0].cache.format_version == 2
