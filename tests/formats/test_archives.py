"""Zip and tar archives, which are read like folders."""

import gzip
import io
import tarfile
import zipfile

import pytest

from tests.support.entity_writers import as_tar, as_zip
from tests.support.formats import read
from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError


def test_each_split_reads_its_own_members_and_a_record_is_traced_to_its_member(project, shardline, monkeypatch):
    members = {f"corpus/eng.{name}": sample_text(split, 9) for name, split in (("train", "train"), ("testb", "test"))}
    (project.root / "corpus.zip").write_bytes(as_zip(members | {"corpus/README": "Hello", "__MACOSX/._a": "x"}))
    project.config["datasets"]["news"] = {"splits": {"train": "corpus.zip", "test": "corpus.zip"}}
    project.configure().prepare().train().evaluate()
    (source,) = project.store.spec.data[0].cache.sources
    assert (source.name, source.archive.name, len(project.store.plan.lengths)) == (
        "corpus.zip/corpus/eng.train",
        "corpus.zip",
        9,
    )
    assert "not read: corpus/README" in project.layout.validation_report("news").read_text()
    assert not list(project.layout.root.rglob("eng.train"))

    monkeypatch.chdir(project.root)
    assert (
        "corpus.zip/corpus/eng.train:1" in shardline("audit", "tagger", "--sample", "corpus.zip/corpus/eng.train:2").out
    )
    assert shardline("audit", "tagger", "--verify").status == 0
    (project.root / "corpus.zip").write_bytes(as_zip(members))
    assert shardline("audit", "tagger", "--verify").status == 1


def tar_with(**fields):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        info = tarfile.TarInfo("a.txt")
        for name, value in fields.items():
            setattr(info, name, value)
        archive.addfile(info)
    return buffer.getvalue()


def declares(size):
    (info := tarfile.TarInfo("a.txt")).size = size
    return gzip.compress(info.tobuf() + b"a" * 1024)


def zip_bomb():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.txt", b"\n" * 8_000_000)
    return buffer.getvalue()


TWO = as_tar({"a.txt": "One line of text.\n", "b.txt": "Another line here.\n"}, "w")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.zip", as_zip({"../a.txt": "x"}), "lies outside it"),
        ("f.zip", as_zip({"a\\..\\..\\a.txt": "x"}), "lies outside it"),
        ("f.zip", as_zip({"C:/a.txt": "x"}), "lies outside it"),
        ("f.tar", as_tar({"../a.txt": "x"}, "w"), "lies outside it"),
        ("f.tar.gz", as_tar({"/a.txt": "x"}), "lies outside it"),
        ("f.tar.gz", tar_with(type=tarfile.SYMTYPE, linkname="../secret"), "is a link or a device"),
        ("f.tar.gz", tar_with(type=tarfile.FIFOTYPE), "is a link or a device"),
        ("f.tar.gz", declares(10**12), "unpacks to more than 1,000 times its size"),
        ("f.zip", zip_bomb(), "unpacks to more than 1,000 times its size"),
        ("f.zip", as_zip({"a": "x", "a/b": "y"}), "twice"),
        ("f.zip", as_zip({"a.txt": "x"})[:-9], "cannot be unpacked"),
        ("f.tar.gz", gzip.compress(TWO[:1024]), "cut short or damaged"),
        ("f.tar.gz", gzip.compress(TWO[:1024] + b"!" + TWO[1025:]), "cut short or damaged"),
        ("f.zip", as_zip({"README.md": "x"}), "holds no text files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path, monkeypatch, name, content, message):
    (scratch := tmp_path / "deep/scratch").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with pytest.raises(ShardlineError, match=f"{name}: .*{message}"):
        read(tmp_path, name, content, "text")
    assert list((tmp_path / "deep").rglob("*")) == [scratch]
