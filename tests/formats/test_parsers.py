"""Damages valid files at random, and checks that each parser returns a result or an error with a location."""

import contextlib
import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import media
from tests.support.entity_writers import FIRST, WRITERS, as_parquet
from tests.support.formats import read_path
from tests.support.language import jsonl
from workflow_lib.chat.replies import parse_reply
from workflow_lib.config.loading import load_config
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.core.errors import ShardlineError
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.graphs import build_graph, decode_graph, encode_graph
from workflow_lib.migrate.dispatch import translate_source
from workflow_lib.migrate.migration import assemble_config
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.translation import ConfigTranslation
from workflow_lib.shards.indexed import write_indexed_dataset
from workflow_lib.sources.text import UnreadableFileError

SYNTAX = [
    *(bytes([byte]) for byte in b"\n\r\t \"'\\,;:#[]{}()$&*!|<>-.09\0\xff"),
    b"null",
    b"1e999",
    b"-1",
    b"9" * 30,
    b"",
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 1 << 16),
        st.sampled_from([0, 1, 1, 2, 9, 1 << 20]),
        st.sampled_from(SYNTAX) | st.binary(max_size=3),
    ),
    min_size=1,
    max_size=4,
)
"""Each edit is a position, the number of bytes to remove there, and the bytes to insert."""
CHAT = [
    {"role": "user", "content": "Add"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}], "weight": 1},
]
LABELLED = [{"text": "Good", "label": 1}, {"text": "Bad, late", "label": 0}]


def apply_edits(content, edits):
    for position, num_removed, inserted in edits:
        position %= len(content.rstrip(b"\0")) + 1
        content = content[:position] + inserted + content[position + num_removed :]
    return content


def write_megatron(folder):
    write_indexed_dataset(folder / "corpus", [np.arange(3), np.arange(4)], "uint16")
    return folder / "corpus"


def file_writer(**contents):
    """Returns a function that writes one file for each suffix into a folder, and returns the first file."""

    def write(folder):
        for suffix, content in contents.items():
            (folder / f"f.{suffix}").write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / f"f.{next(iter(contents))}"

    return write


SOURCES = {
    "conll": ("conll", file_writer(tsv="-DOCSTART-\tO\n\n# id = 4\nAna\tB-PER\nLind\tI-PER\n\nOslo\tB-LOC\n")),
    "bmes": ("bmes", file_writer(bmes="甲 B-ORG\n乙 M-ORG\n丙 E-ORG\n\n丁 S-PER\n")),
    "brat": ("brat", file_writer(txt="Ana met\nBo Lind", ann="T1\tPER 0 3\tAna\nT2\tPER 8 10;11 15\tBo Lind\nR1\tx\n")),
    "spans": (
        "jsonl",
        file_writer(jsonl=jsonl([{"text": "Ana met Bo", "entities": [[0, 3, "PER"], [8, 10, "PER"]]}] * 2)),
    ),
    "tags": ("jsonl", file_writer(jsonl=jsonl([{"tokens": ["Ana", "met"], "ner_tags": ["B-PER", "O"]}] * 2))),
    "array": ("jsonl", file_writer(json=json.dumps(LABELLED, indent=1))),
    "chat": ("messages", file_writer(jsonl=jsonl([{"messages": CHAT}] * 2))),
    "literals": ("dict_lines", file_writer(txt="{'Question': 'Why?', 'answer': 'So.'}\n" * 2)),
    "csv": ("csv", file_writer(csv='Title\ntext;label\n"a; ""b""";1\nc;0\n')),
    "text": ("text", file_writer(txt="One line.\n\nAnother.\n".encode("utf-16"))),
    "gzip": ("jsonl", file_writer(gz=gzip.compress(jsonl(LABELLED).encode(), mtime=0))),
    "zstd": ("jsonl", file_writer(zst=zstd.compress(jsonl(LABELLED).encode()))),
    **{
        name: (format, lambda folder, name=name: file_writer(**{name: WRITERS[name]([FIRST, FIRST])})(folder))
        for format, names in {
            "conll": ["label-studio.conll", "conll.xz"],
            "jsonl": ["label-studio.json", "ner-annotator.json", "browser.jsonl", "doccano.zip", "tokens.jsonl.bz2"],
            "csv": ["label-studio.csv", "kaggle.csv", "datasets.csv", "spaced.csv"],
            "xlsx": ["words.xlsx"],
            "webanno": ["webanno.tsv"],
            "pubtator": ["pubtator.txt"],
            "brat": ["brat.tar.gz"],
        }.items()
        for name in names
    },
    "parquet": ("parquet", file_writer(parquet=as_parquet(LABELLED))),
    "megatron": ("megatron", write_megatron),
    "mmap": (
        "mmap",
        file_writer(bin=np.arange(7, dtype=np.uint16).tobytes(), npy=media.npy([[0, 3], [3, 7]], np.int64)),
    ),
    "series": ("time_series", file_writer(csv='series,caption\n"1, 2.5, 3",up\n"[[1, 2], [3, 4]]",two\n')),
    "graphs": ("graph", file_writer(jsonl=jsonl(media.graph_rows(2)))),
    "images": ("images", lambda folder: file_writer(png=media.picture(0), json='{"caption": "red"}')(folder).parent),
    "tar": ("webdataset", lambda folder: media.write_tar(folder / "f.tar", media.image_members([0, 1]))),
    "episodes": ("webdataset", lambda folder: media.write_tar(folder / "f.tar", media.step_members(0, [0, 1]))),
    "calvin": ("calvin", lambda folder: media.write_export(folder, [2, 2])),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_damaged_file_gives_valid_records_or_a_located_error(tmp_path, source):
    format, write = SOURCES[source]
    options = {"dtype": "uint16"} if format == "mmap" else {}
    path = write(tmp_path)
    original = {file: file.read_bytes() for file in sorted(tmp_path.rglob("*")) if file.is_file()}
    assert read_path(path, format, **options)[1] == []

    @given(st.sampled_from(list(original)), EDITS)
    def check(target, edits):
        for file, content in original.items():
            file.write_bytes(apply_edits(content, edits) if file == target else content)
        try:
            contents, errors, reader = read_path(path, format, **options)
            places = [finding.place for finding in reader.findings.listed]
        except UnreadableFileError as error:  # a format that reads a file to learn which others there are
            contents, errors, places = [], [error], [error.place]
        assert contents or errors
        assert all(str(tmp_path) in place for place in places)
        assert [problem for content in contents for problem in content.find_problems()] == []

    check()


@pytest.mark.parametrize("kind", ["npz", "pt"])
@given(edits=EDITS)
def test_a_damaged_graph_is_valid_or_refused(kind, edits):
    torch.save({"x": torch.ones(3, 2), "edge_index": torch.tensor([[0, 1], [1, 2]])}, saved := io.BytesIO())
    original = saved.getvalue() if kind == "pt" else encode_graph(build_graph([[1], [2]], [[0], [1]]))
    with contextlib.suppress(InvalidMediaError):
        graph = decode_graph(apply_edits(original, edits))
        assert (graph.edge_index < len(graph.x)).all()


@given(edits=EDITS)
def test_a_damaged_reply_is_a_message_or_refused(edits):
    original = b'<think>So.</think>Sum:<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    with contextlib.suppress(ShardlineError):
        parts = parse_reply(apply_edits(original, edits).decode(errors="replace"))
        assert all(isinstance(part["value"], str) for part in parts)


@pytest.mark.parametrize("example", ["ncbi-heads", "sft", "robot"])
def test_a_damaged_config_loads_or_is_refused_at_its_place(tmp_path, example):
    original, path = (WORKFLOW_DIR / f"config/examples/{example}.yaml").read_bytes(), tmp_path / "config.yaml"

    @given(EDITS)
    def check(edits):
        path.write_bytes(apply_edits(original, edits))
        try:
            load_config([path])
        except ShardlineError as error:
            if str(path) not in str(error):
                raise

    check()


@pytest.mark.parametrize(
    "source", sorted((Path(__file__).parents[1] / "migrate/configs").iterdir()), ids=lambda path: path.name
)
def test_a_damaged_source_is_migrated_or_refused_by_name(tmp_path, source):
    path = Path(shutil.copy(source, tmp_path))

    @settings(max_examples=40)
    @given(EDITS)
    def check(edits):
        path.write_bytes(apply_edits(source.read_bytes(), edits))
        try:
            translation = ConfigTranslation(MigrationRequest.from_cli(path))
            translate_source(translation)
            assemble_config(translation)
        except ShardlineError as error:
            if path.name not in str(error):
                raise

    check()
