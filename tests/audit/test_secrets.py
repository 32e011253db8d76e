"""What may be secret stays in the store, and a received checkpoint runs no code."""

import hashlib
import json
import pickle
import shutil
import stat
from pathlib import Path

import pytest
import yaml
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

from tests.audit.test_audit import SHORT, git
from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.training.checkpoints import CheckpointReader

SECRETS = {
    "SLACK_BOT_TOKEN={}": "made-up-1",
    "DB_PASS={}": "made-up-2",
    "wandb login {}": "made-up-3",
    "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----": "made-up-4",
}


def shared_files(project, shardline):
    """Returns the files that people pass on: the model, a checkpoint, the card, the crate, the report and scores."""
    project.evaluate()
    for stage in ("analyze", "report"):
        project.execute(stage, run="tagger")
    shardline("audit", "tagger", "--card", project.files.root / "card.md", "--crate", project.files.root / "crate")
    folders = (project.files.root, project.store.model_dir, project.store.checkpoint_dir(3))
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def test_the_uncommitted_diff_stays_in_the_store_for_its_owner(project, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    project.write("job.sh", "RATE=1\n")
    for command in (["init"], ["add", "job.sh"], ["commit", "-m", "Start"]):
        git(project.root, *command)
    project.write("job.sh", "\n".join(line.format(secret) for line, secret in SECRETS.items()))
    files = shared_files(project.configure(**SHORT).prepare().train(), shardline)
    assert [path for path in files if b"made-up-" in path.read_bytes()] == []

    checkout = project.provenance()["stretches"][0]["software"]["checkouts"]["project"]
    assert (checkout["commit"], checkout["changed_files"]) == (git(project.root, "rev-parse", "HEAD")[:40], ["job.sh"])
    diff = project.store.root / "private" / f"{checkout['diff_sha256']}.diff"
    assert (digest_file(diff), all(map(diff.read_text().__contains__, SECRETS.values()))) == (diff.stem, True)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (diff, diff.parent)] == [0o600, 0o700]


def test_no_part_of_a_url_but_its_host_leaves_the_store(project, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    for split in ("train", "test"):
        url = f"https://me:made-up-1@example.org/s/made-up-2/made-up-{split}.tsv?sig=made-up-3"
        source = {"url": url, "sha256": digest_file(project.root / f"data/{split}.tsv")}
        project.config["datasets"]["news"]["splits"][split] = source
    files = shared_files(project.configure({"mirror": "data"}, **SHORT).fetch().prepare().train(), shardline)
    assert [path for path in [*files, project.store.spec_path] if b"made-up-" in path.read_bytes()] == []

    rebuilt = yaml.safe_load(shardline("audit", "tagger", "--config").out)["datasets"]["news"]["splits"]["train"]
    assert rebuilt[0]["url"] == "https://example.org/s/made-up-2/made-up-train.tsv"
    assert shardline("audit", "tagger", "--sample", "made-up-train.tsv:1", "--json").json["lineage"][0]["line"] == 1
    assert shardline("audit", "tagger", "--verify").status == 0


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def rewrite_provenance(folder, change):
    provenance = json.loads((folder / "provenance.json").read_text())
    change(provenance)
    (folder / "provenance.json").write_text(json.dumps(provenance))


@pytest.fixture
def received(make_project, project, monkeypatch):
    """Copies another project's store into this project, and returns its last checkpoint, which the run resumes from."""
    sender = make_project("theirs", **SHORT).prepare().train()
    monkeypatch.chdir(project.root)
    folder = shutil.copytree(sender.store.root, project.root / "received") / "step-3"
    project.configure(training={"epochs": None, "max_steps": 4, "resume_from": str(folder)})
    return folder


def test_opening_a_received_checkpoint_runs_none_of_its_code(project, received):
    (received / ".metadata").write_bytes(trap := pickle.dumps(Trap()))
    rewrite_provenance(
        received, lambda provenance: provenance["files"].update({".metadata": hashlib.sha256(trap).hexdigest()})
    )
    with pytest.raises(ShardlineError) as refusal:
        project.prepare().train()
    assert not Path("ran").exists()
    assert ".metadata is not opened: it would run pathlib" in str(refusal.value)


class Attribute:
    def __init__(self, *arguments):
        self.__reduce_ex__ = lambda protocol: (getattr, arguments)


def test_an_index_may_read_an_enums_member_as_debian_12s_python_saves_it_and_no_other_attribute(tmp_path):
    def read(owner, name):
        (tmp_path / ".metadata").write_bytes(pickle.dumps(Attribute(owner, name)))
        return CheckpointReader(tmp_path).read_metadata()

    assert read(_MEM_FORMAT_ENCODING, "TORCH_CHANNELS_LAST") is _MEM_FORMAT_ENCODING.TORCH_CHANNELS_LAST
    for owner, name in ((_MEM_FORMAT_ENCODING, "__init__"), (tmp_path, "unlink")):
        with pytest.raises(ShardlineError, match=f"it would read the attribute {name}"):
            read(owner, name)


def test_a_received_checkpoint_cannot_name_files_outside_itself(project, received):
    rewrite_provenance(
        received, lambda provenance: provenance["files"].update({"../run.json": digest_file(received / "../run.json")})
    )
    with pytest.raises(ShardlineError, match="is damaged"):
        project.prepare()


def test_a_received_model_cannot_have_its_own_plugins_imported(project, received, shardline):
    project.write("received/trap.py", "open('ran', 'w').close()\n")
    rewrite_provenance(
        received.parent / "model", lambda provenance: provenance["config"].update(plugins=["received.trap"])
    )
    assert shardline("predict", "received/model", "Ann left.").status == 0
    assert not Path("ran").exists()
