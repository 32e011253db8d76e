"""Tests that input past a stated limit is refused with its location, within a cap on memory."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import zipfile

import pyarrow
import pytest
import torch
from backports import zstd
from PIL import Image
from pyarrow import parquet

from tests.support import media
from tests.support.formats import read, read_path
from tests.support.language import use_rows, use_task
from tests.support.tables import covering
from workflow_lib.config.problems import ConfigError
from workflow_lib.config.yaml_documents import read_document
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.core import limits
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.graphs import decode_graph
from workflow_lib.media.images import read_image_header
from workflow_lib.stages.jobs.tokens import EncodingSpec

CAPPED = """
import resource, sys
from pathlib import Path
from tests.support.formats import read_path
held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 10**9, held + 10**9))
for name in sys.argv[1:]:
    print(*read_path(Path(name))[1])
"""


def test_at_the_real_limits_a_gigabyte_is_enough_to_refuse(tmp_path):
    (tmp_path / "line.jsonl").write_text('{"text": "a"}\n{"text": "' + "a" * 70_000_000)
    (tmp_path / "array.json").write_text('[\n{"text": "' + "a" * 70_000_000)
    (tmp_path / "blank.jsonl.zst").write_bytes(zstd.compress(b"\n" * 10**8) * 1000)
    (tmp_path / "line.jsonl.gz").write_bytes(gzip.compress(b"a" * 10**7) * 1000)
    huge = tarfile.TarInfo("a.png")
    huge.type, huge.size = tarfile.XHDTYPE, 7 * 10**9
    (tmp_path / "header.tar").write_bytes(huge.tobuf(tarfile.USTAR_FORMAT) + bytes(9728))
    expected = {
        "line.jsonl": ":2: begins a record of more than 4,000,000 characters",
        "array.json": ":2: begins a record of more than 4,000,000 characters",
        "blank.jsonl.zst": ":1: unpacks to more than 1,000 times its size",
        "line.jsonl.gz": ":1: begins a record of more than 4,000,000 characters",
        "header.tar": ": is cut short, or no uncompressed tar",
    }
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in expected)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=WORKFLOW_DIR, timeout=120)
    assert result.returncode == 0, result.stderr
    for line, (name, message) in zip(result.stdout.splitlines(), expected.items(), strict=True):
        assert line.startswith(name + message)


@pytest.mark.slow
@pytest.mark.parametrize("case", covering(["masked_lm", "ner", "sft"], "ner"))
def test_the_costliest_record_within_the_limits_is_encoded_in_four_gigabytes(project, language_models, case):
    """In these rows each character is a word of its own, or takes four tokens."""
    plain, annotated = limits.MAX_RECORD_CHARS - 20, limits.MAX_ANNOTATED_CHARS
    row = {
        "masked_lm": lambda: {"text": "a," * (plain // 2)},
        "ner": lambda: {"text": "a," * (annotated // 2), "label": [[0, 1, "X"]]},
        "sft": lambda: {"prompt": "a", "completion": "😀" * (annotated - 1)},
    }[case]()
    use_rows(use_task(project, case, language_models), {"train": [row]})
    encoded = project.layout.encoded_part(
        "news", EncodingSpec.for_run(project.snapshot().config, "tagger").slug, "train", 0
    )
    project.prefix = ["prlimit", f"--as={4 * 10**9}"]
    project.snakemake(encoded.relative_to(project.root))
    assert json.loads(encoded.read_text())["chunks"][0]["samples"]


def test_text_past_the_limits_is_refused_in_any_format(tmp_path):
    (error,) = read(tmp_path, "f.jsonl", json.dumps({"text": "a b " * 12_500_000}))[1]
    assert error.startswith("f.jsonl:1: begins a record of more than 4,000,000 characters")
    (error,) = read(tmp_path, "f.jsonl", json.dumps({"prompt": "a", "completion": "b" * 1_000_000}))[1]
    assert "has 1,000,001 characters of text, and a record of conversations may have 1,000,000" in error
    parquet.write_table(pyarrow.table({"text": ["a", "b" * 4_000_001]}), tmp_path / "f.parquet")
    (error,) = read_path(tmp_path / "f.parquet")[1]
    assert error.startswith("f.parquet:2: has 4,000,001 characters of text")


def test_a_config_of_too_many_values_is_refused_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONFIG_VALUES", 100)
    (path := tmp_path / "config.yaml").write_text("a: [" + "a, " * 300 + "}")
    with pytest.raises(ConfigError, match="has more than 100 values"):
        read_document(path)


@pytest.fixture
def small_limits(monkeypatch):
    for name, value in {"MAX_RECORD_CHARS": 1000, "MAX_RECORD_LINES": 50, "MAX_MEDIA_BYTES": 5000}.items():
        monkeypatch.setattr(limits, name, value)


@pytest.mark.parametrize(
    ("name", "options", "valid", "endless", "line"),
    [
        ("f.conll", {}, "a\tB-X\nb\tO\n\n" * 40, "a\tO\n" * 51, 121),
        ("f.csv", {}, "text,label\n" + '"a\nb",1\n' * 40, '"' + "a,1\n" * 51, 82),
        ("f.txt", {"format": "text", "record": "paragraph"}, "a\nb\n\n" * 40, "a\n" * 60, 122),
        ("f.txt", {"format": "text"}, "a" * 1000 + "\r\n", "a" * 1001, 2),
    ],
    ids=["conll", "csv", "paragraphs", "lines"],
)
@pytest.mark.usefixtures("small_limits")
def test_a_limit_is_for_each_record_and_not_for_the_file(tmp_path, name, options, valid, endless, line):
    assert read(tmp_path, name, valid, **options)[1] == []
    (error,) = read(tmp_path, name, valid + endless, **options)[1]
    assert error.startswith(f"{name}:{line}: begins a record of more than 1,000 characters or 50 lines")


@pytest.mark.parametrize("depth", [limits.MAX_NESTING_DEPTH + 1, 900, 100_000])
@pytest.mark.parametrize("layout", ["{}\n", "[\n{}]"])
def test_deep_json_is_refused_at_its_line(tmp_path, depth, layout):
    def nested(levels):
        return layout.format('{"text": "a", "meta": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}")

    assert read(tmp_path, "f.json", nested(limits.MAX_NESTING_DEPTH))[1] == []
    (error,) = read(tmp_path, "f.json", nested(depth))[1]
    assert error.startswith(f"f.json:{layout.count('[') + 1}: is nested more than 100 levels deep")


@pytest.mark.usefixtures("small_limits")
def test_large_media_are_refused_before_they_are_read(tmp_path):
    (tmp_path / "a.png").write_bytes(media.picture(0) + bytes(5000))
    (error,) = read(tmp_path, "f.jsonl", json.dumps({"image": "a.png", "caption": "red"}))[1]
    assert "has more than 5,000 bytes" in error
    for member, size, limit in (("a.png", 5001, "5,000"), ("a.txt", 1001, "1,000")):
        (error,) = read(tmp_path, "f.tar", media.write_tar(tmp_path / "f.tar", [(member, "a" * size)]).read_bytes())[1]
        assert f"its {member[1:]} has more than {limit} bytes" in error

    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(5001))
    torch.save({"x": torch.zeros(1, 1).expand(10**6, 10**6), "edge_index": torch.zeros(2, 0)}, view := io.BytesIO())
    for graph in (packed, view):
        with pytest.raises(InvalidMediaError, match="more than 5,000 bytes"):
            decode_graph(graph.getvalue())


def test_an_image_of_too_many_pixels_is_refused_by_its_header():
    Image.new("1", (8_001, 8_000)).save(buffer := io.BytesIO(), "PNG")
    with pytest.raises(InvalidMediaError, match="is too large"):
        read_image_header(buffer.getvalue())


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)),
        "a: &a [*a]\n",
        "a: " + "[" * 150 + "]" * 150,
    ],
    ids=["aliases", "circle", "deep"],
)
def test_a_config_that_has_no_end_is_refused(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"config.yaml:\d+: .*past 200,000 values or 100 levels"):
        read_document(path)


def test_a_members_name_never_becomes_a_path(project, tmp_path):
    names = ["../../escaped", f"{tmp_path}/absolute", "a/$(touch made)"]
    members = [
        (f"{name}.{suffix}", value)
        for name in names
        for suffix, value in [("png", media.picture(len(name))), ("txt", name)]
    ]
    media.write_tar(project.root / "data/shards/0.tar", members)
    project.config = {"datasets": {"news": {"format": "webdataset", "splits": {"train": "data/shards"}}}}
    project.write("config/config.yaml", json.dumps(project.config))
    assert json.loads(project.convert().validate().layout.validation_report("news").read_text())["samples"] == 3
    created = [path for path in tmp_path.rglob("*") if path.stem in ("escaped", "absolute", "made")]
    assert created == []


@pytest.mark.parametrize("name", ["a b", "$(touch x)", "a;b", "../a", "-a"])
def test_a_name_that_a_shell_could_misread_is_refused(project, name):
    project.configure({"runs": {name: project.config["runs"]["tagger"] | {"training": {"seed": 1}}}})
    with pytest.raises(ConfigError, match="letters"):
        project.snapshot()
