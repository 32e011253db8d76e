"""Splits in cloud storage, against a real S3 server (rclone) and a small stand-in for the hub."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import fsspec
import pytest
import yaml

from tests.support.hub import serve_repository
from tests.support.language import jsonl, rows_of
from tests.support.project import wait_for
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.errors import ShardlineError

KEY, SECRET = "AKIAMADEUP", "made-up-secret-0123"
ROWS = rows_of("labels", "train", 40)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def server(tmp_path, monkeypatch):
    if not shutil.which("rclone"):
        pytest.skip("needs rclone 1.65 or later, which can serve S3")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "s3/corpus").mkdir(parents=True)
    variables = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    variables |= {"EC2_METADATA_DISABLED": "true", "REQUEST_CHECKSUM_CALCULATION": "when_required"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    command = ["rclone", "serve", "s3", tmp_path / "s3", f"--addr=127.0.0.1:{port}", f"--auth-key={KEY},{SECRET}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: is_listening(port), "rclone", 30)
            yield process
        finally:
            process.kill()


@pytest.fixture
def put(server):
    def write(name, rows):
        fsspec.filesystem("s3", skip_instance_cache=True).pipe(f"corpus/{name}", jsonl(rows).encode())

    write("web/b.jsonl", ROWS[:12])
    write("web/deep/c.jsonl", ROWS[12:24])
    write("web/.hidden.jsonl", ROWS[30:])
    return write


def use(project, source, **settings):
    project.config["datasets"]["news"] = {"splits": {"train": source}, **settings}
    return project.configure(task={"kind": "classification"}, training={"epochs": 1})


def names(project):
    return [file.name for file in project.snapshot().raw["news"]["train"]]


def test_a_folder_a_pattern_and_an_object_are_listed(project, put):
    b, c = "s3://corpus/web/b.jsonl", "s3://corpus/web/deep/c.jsonl"
    for source in ("s3://corpus/web", "s3://corpus/web/", "s3://corpus/web/**/*.jsonl", [b, "s3://corpus/w*"]):
        assert names(use(project, source, format="jsonl")) == [b, c]
    assert names(use(project, "s3://corpus/web/{deep/c,b}.jsonl")) == [c, b]
    put("odd/d [1] {x}.jsonl", ROWS[:3])
    assert names(use(project, odd := "s3://corpus/odd/d [1] {x}.jsonl").fetch().convert()) == [odd]
    with pytest.raises(ConfigError, match=r"no object matches s3://corpus/web/\*.csv"):
        use(project, "s3://corpus/web/*.csv").snapshot()


def test_objects_are_pinned_audited_and_fetched_once_and_no_credential_is_stored(project, put, shardline):
    use(project, "s3://corpus/web/**/*.jsonl").fetch().prepare().train()
    files = project.provenance()["datasets"][0]["files"]
    assert [(file["name"], len(file["commit"])) for file in files] == [(name, 32) for name in names(project)]
    with contextlib.chdir(project.root):
        assert shardline("audit", "tagger", "--sample", "s3://corpus/web/deep/c.jsonl:3", "--json").json["steps"]
        assert shardline("audit", "tagger", "--verify", "--json").json["out_of_reach"] == []
        pinned = yaml.safe_load(shardline("audit", "tagger", "--config").out)["datasets"]["news"]["splits"]["train"]
        shardline("gc", "--delete")
    assert [source["version"] for source in pinned] == [file["commit"] for file in files]
    assert len(list(project.layout.download_path("x").parent.glob("[!.]*"))) == 2
    stored = (path.read_bytes() for path in project.root.rglob("*") if path.is_file())
    assert not any(KEY.encode() in content or SECRET.encode() in content for content in stored)

    before = set(project.snapshot().downloads)
    put("web/a.jsonl", ROWS[24:30])
    put("web/b.jsonl", ROWS[:11])
    assert len(set(project.snapshot().downloads) - before) == 2
    assert project.fetch().prepare().store.spec.data[0].cache.num_samples == 29
    with pytest.raises(ConfigError, match=r"b.jsonl has the version \w+, but the config says"):
        use(project, pinned).snapshot()


def test_an_object_that_changes_before_its_download_is_not_kept(project, put):
    (sha256,) = (snapshot := use(project, "s3://corpus/web/b.jsonl").snapshot()).downloads
    put("web/b.jsonl", ROWS[:3])
    with pytest.raises(ShardlineError, match="has changed since the workflow started"):
        project.execute("fetch", snapshot, sha256=sha256)
    assert not project.layout.download_path(sha256).exists()


def test_a_refusal_is_an_error_at_first_and_later_leaves_the_last_listing(project, put, monkeypatch, caplog):
    listed = names(use(project, "s3://corpus/web/*.jsonl"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert names(project) == listed
    assert "The last listing is used" in caplog.text
    with pytest.raises(ConfigError, match=r"could not be read \(PermissionError\). Check the network and your cred"):
        use(project, "s3://corpus/web/b.jsonl").snapshot()


@pytest.mark.parametrize("uri", [f"s3://{KEY}:{SECRET}@corpus/a.jsonl", f"gs://corpus/a.jsonl?token={SECRET}"])
def test_credentials_in_the_config_are_refused_and_not_repeated(project, uri):
    with pytest.raises(ConfigError, match="must hold no credentials") as refusal:
        use(project, uri, format="jsonl").snapshot()
    assert SECRET not in str(refusal.value)


def test_a_missing_library_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ConfigError, match=r"gcsfs is not installed. Run `pip install"):
        use(project, "gs://corpus/a.jsonl").snapshot()


@pytest.mark.slow
def test_the_workflow_reads_files_of_the_hub(project):
    files = {"a.jsonl": jsonl(ROWS[:5]).encode(), "b.jsonl": jsonl(ROWS[5:9]).encode(), "README.md": b"Hello"}
    with serve_repository("datasets", "lab/web", files) as hub:
        project.env = {"HF_ENDPOINT": hub.url}
        use(project, f"hf://datasets/lab/web@{hub.commit}/*.jsonl")
        project.snakemake("results/datasets/news/train/manifest.json")
        assert "Nothing to be done" in project.snakemake("results/datasets/news/train/manifest.json")
    assert json.loads(project.layout.manifest("news", "train").read_text())["samples"] == 9
    assert sorted(hub.downloads) == ["a.jsonl", "b.jsonl"]
