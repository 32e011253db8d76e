"""Writing shards, reading them back and validating them."""

import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import webdataset

from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.indexed import write_indexed_dataset
from workflow_lib.shards.tar_reader import read_own_samples, read_tar_samples
from workflow_lib.shards.validation import validate_shards

SMALL_SHARDS = {"datasets": {"news": {"shard_samples": 20}}}


def train_folder(project):
    return project.layout.shards_dir("news", "train")


def contents(project):
    return {path.name: path.read_bytes() for path in train_folder(project).glob("[!.]*") if path.is_file()}


def test_two_conversions_give_the_same_bytes_whatever_the_parts(make_project):
    one = make_project("one", top=SMALL_SHARDS).convert()
    three = make_project("three", top=SMALL_SHARDS).configure({"datasets": {"news": {"parts": 3}}}).convert()
    assert len(contents(one)) == 2 * 4 + 1
    assert contents(one) == contents(three)


def test_a_shard_has_the_bytes_that_webdataset_would_write(project):
    tar, expected = train_folder(project.convert()) / "shard-000000.tar", io.BytesIO()
    with webdataset.TarWriter(expected, encoder=False, user="", group="", mode=0o644, mtime=0) as writer:
        for sample in webdataset.WebDataset(str(tar), shardshuffle=False):
            writer.write({"__key__": sample["__key__"], "json": sample["json"]})
    assert tar.read_bytes() == expected.getvalue()
    assert read_own_samples(tar) == list(read_tar_samples(tar))


def test_the_stock_webdataset_reader_reads_them(project):
    folder = train_folder(project.configure(SMALL_SHARDS).convert())
    manifest = json.loads((folder / "manifest.json").read_text())
    urls = [str(folder / shard["name"]) for shard in manifest["shards"]]
    samples = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    lines = (project.root / "data/train.tsv").read_text().splitlines()
    assert [sample["__key__"] for sample in samples] == [f"{number:09d}" for number in range(manifest["samples"])]
    assert [word for sample in samples for word in sample["json"]["words"]] == [
        line.split("\t")[0] for line in lines if line
    ]
    assert all(lines[sample["json"]["source"]["line"] - 1].startswith(sample["json"]["words"][0]) for sample in samples)


def test_shards_of_a_split_that_has_shrunk_are_removed(project):
    project.configure(SMALL_SHARDS).convert().write("data/train.tsv", sample_text("train", 30))
    assert [name for name in sorted(contents(project.convert())) if name.endswith(".tar")] == [
        "shard-000000.tar",
        "shard-000001.tar",
    ]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[600] ^= 1
    path.write_bytes(content)


def cut_at_a_member(path):
    path.write_bytes(path.read_bytes()[: np.load(path.with_suffix(".index.npy"))[5]])


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        cut_at_a_member,
        lambda path: path.write_bytes(path.read_bytes()[:700]),
        lambda path: path.write_bytes(b""),
        lambda path: path.with_suffix(".index.npy").write_bytes(b"junk"),
    ],
)
def test_a_damaged_shard_fails_validation_by_name_and_the_report_stays(project, damage):
    damage(train_folder(project.configure(SMALL_SHARDS).convert()) / "shard-000001.tar")
    with pytest.raises(ShardlineError, match=r"train/.pieces/\w+_1(.|\n)*Delete results/datasets/news/train and rerun"):
        project.validate()
    errors = json.loads(project.layout.validation_report("news").read_text())["errors"]
    assert {"_1." in error["place"] for error in errors} == {True}
    assert not project.layout.validation_marker("news").exists()
    assert "shard-000001" in validate_shards(train_folder(project)).errors[0].place


def test_a_deleted_shard_is_linked_again(project):
    before = contents(project.configure(SMALL_SHARDS).convert())
    (train_folder(project) / "shard-000001.tar").unlink()
    assert "shard-000001" in validate_shards(train_folder(project)).errors[0].place
    project.execute("manifest", dataset="news", split="train")
    assert contents(project) == before


def test_duplicates_leaks_and_lookalike_labels_warn_with_both_places(project):
    first = sample_text("train", 1)
    project.write("data/train.tsv", sample_text("train", 73) + first + "Bergen\tB-loc\n")
    project.write("data/test.tsv", "Hello\tO\n\n" + first)
    report = json.loads(project.convert().validate().layout.validation_report("news").read_text())
    warnings = {warning["kind"]: f"{warning['place']} {warning['message']}" for warning in report["warnings"]}
    line = sample_text("train", 73).count("\n") + 1
    assert warnings["duplicate"].startswith(f"data/train.tsv:{line} same text as data/train.tsv:1 ")
    expected = (
        "data/test.tsv:3 same text as data/train.tsv:1 (1 of 2 in test also in train); "
        "the matching records of train are dropped from training"
    )
    assert warnings["leak"] == expected
    assert "Did you mean 'LOC'?" in warnings["rare label"]


def test_a_label_that_training_never_sees_is_an_error_unless_declared(project):
    project.write("data/test.tsv", "Hello\tO\n\nAcme\tB-ORGG\n")
    with pytest.raises(ShardlineError, match=r"data/test.tsv:3: this sample has the label 'ORGG'.*Did you mean 'ORG'"):
        project.convert().validate()
    project.configure({"datasets": {"news": {"labels": ["PER", "LOC", "ORG", "ORGG"]}}}).convert().validate()
    assert project.layout.validation_marker("news").exists()


def test_a_raw_file_edited_in_mid_run_is_never_recorded_as_the_one_used(project):
    snapshot = project.snapshot()
    project.write("data/train.tsv", "Other\tO\n")
    with pytest.raises(ShardlineError, match=r"data/train\.tsv has changed since the workflow started"):
        project.execute("convert", snapshot, dataset="news", split="train", part="0")


def test_the_token_cache_has_megatrons_layout(tmp_path):
    write_indexed_dataset(tmp_path / "x", [[5, 6, 7], [8], [9, 10]], "uint16")
    header = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\x08" + np.array([3, 4], "<u8").tobytes()
    arrays = np.array([3, 1, 2], "<i4").tobytes() + np.array([0, 6, 8, 0, 1, 2, 3], "<i8").tobytes()
    assert (tmp_path / "x.idx").read_bytes() == header + arrays
    assert np.fromfile(tmp_path / "x.bin", "<u2").tolist() == [5, 6, 7, 8, 9, 10]


def test_tar_headers_hold_no_time_or_owner(project):
    shard = train_folder(project.convert()) / "shard-000000.tar"
    expected = io.BytesIO()
    with tarfile.open(shard) as written, tarfile.open(fileobj=expected, mode="w", format=tarfile.USTAR_FORMAT) as plain:
        for member in written:
            header = tarfile.TarInfo(member.name)
            header.size = member.size
            plain.addfile(header, written.extractfile(member))
    assert shard.read_bytes() == expected.getvalue()


def test_writing_shards_needs_no_torch_and_leaves_the_users_webdataset_whole():
    program = """
import sys, workflow_lib.shards.webdataset_import
assert "torch" not in sys.modules
import torch, webdataset
assert issubclass(webdataset.WebDataset, torch.utils.data.IterableDataset)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
