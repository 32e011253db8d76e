"""Stores a tiny project in today's formats: `python -m tests.stored.make NAME`, when a format's version is raised.

An archive that is committed is never made again.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.language import use_images
from tests.support.models import save_tiny_model
from tests.support.project import NO_DROPOUT, Project, one_step, sample_text
from workflow_lib.api import PreparedRun

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def make(root):
    """The run `finished` is trained and scored. `tagger` has stopped after step 2 of 6."""
    project = Project(root, "model")
    save_tiny_model(root / "model", "bert", **SIZES)
    project.write("data/train.tsv", sample_text("train", 24))
    use_images(project, {"train": 2}, "pictures").configure(**NO_DROPOUT, validation={})
    project.configure({"runs": {"finished": project.config["runs"]["tagger"] | {"training": {"epochs": 1}}}})
    one_step(one_step(project.prepare())).train(run="finished").evaluate("finished")
    with contextlib.chdir(root):
        next(iter(batches := PreparedRun("tagger").batches()))
    project.write("loader.json", json.dumps(batches.state_dict()))
    project.root = shutil.copytree(root, root.with_name("uninterrupted"), symlinks=True)
    (root / "steps.json").write_text(json.dumps(project.train().steps()))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    os.environ["SLURMD_NODENAME"] = "node"
    archive = Path(__file__).with_name(f"{sys.argv[1]}.tar.xz")
    # Without git, so that provenance holds no diff of the checkout.
    with tempfile.TemporaryDirectory() as folder, mock.patch("workflow_lib.training.environment._git", return_value=""):
        make(root := Path(folder, "project"))
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("config/config.yaml", "data", "model", "results", "loader.json", "steps.json"):
                tar.add(root / name, name, filter=anonymous)
