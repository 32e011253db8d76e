"""`fetch_weights` follows a model's index, and converts pickled weights without running their code."""

import contextlib
import json
import os
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.hub import COMMIT, serve_repository
from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models import fetching
from workflow_lib.models.safetensors_files import open_stored_tensors
from workflow_lib.models.settings import ModelSource
from workflow_lib.stages.jobs.sources import FetchWeightsJob

INDEX, PICKLE, PICKLE_INDEX = "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"


@pytest.fixture
def folder(tmp_path, language_models):
    """GPT-2 with no weights yet, and with a pickle that is none."""
    path = shutil.copytree(language_models["gpt2"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (path / "training_args.bin").write_text("not weights")
    return path


@pytest.fixture(scope="module")
def state(language_models):
    """The embeddings and the head share their memory, and two other tensors are views of one."""
    state = transformers.AutoModelForCausalLM.from_pretrained(language_models["gpt2"]).state_dict()
    state["transformer.ln_f.weight"], state["transformer.ln_f.bias"] = torch.randn(32, 2).bfloat16().T
    return state


def write_index(path, weight_map):
    path.write_text(json.dumps({"weight_map": weight_map}))


def save_weights(folder, state, layout):
    """Returns the names of the files."""
    if layout in ("zip", "legacy"):
        torch.save(state, folder / PICKLE, _use_new_zipfile_serialization=layout == "zip")
        return {PICKLE}
    is_pickled = layout == "pickled shards"
    pattern = "pytorch_model-0000{}-of-00002.bin" if is_pickled else "model.safetensors-0000{}-of-00002.safetensors"
    weight_map = {key: pattern.format(1 + number % 2) for number, key in enumerate(state)}
    for name in set(weight_map.values()):
        shard = {key: state[key].clone().contiguous() for key in state if weight_map[key] == name}
        (torch.save if is_pickled else save_file)(shard, folder / name)
    write_index(folder / (index := PICKLE_INDEX if is_pickled else INDEX), weight_map)
    if not is_pickled:
        (folder / PICKLE).write_text("never read, since there are safetensors")
    return {index, *weight_map.values()}


def fetch(name, target):
    return fetching.fetch_weights(ModelSource(name=str(name)), target, lambda slug: target.parent / slug, None)


@pytest.mark.parametrize("layout", ["zip", "legacy", "pickled shards", "named shards"])
def test_a_folder_and_the_hub_give_the_same_safetensors(folder, state, tmp_path, monkeypatch, layout):
    needed = save_weights(folder, state, layout) | {"config.json", "generation_config.json"}
    local = fetch(folder, tmp_path / "local")
    stored = {key: source.read(...) for key, source in open_stored_tensors(tmp_path / "local").items()}
    torch.testing.assert_close(stored, dict(state), atol=0, rtol=0)
    assert not any(".bin" in name for name in local.files)
    assert local.read_from == {str(folder / name): digest_file(folder / name) for name in needed}

    with serve_repository("models", "some/model", {path.name: path.read_bytes() for path in folder.iterdir()}) as hub:
        download = partial(fetching.snapshot_download, endpoint=hub.url, cache_dir=tmp_path / "cache", token=False)
        monkeypatch.setattr(fetching, "snapshot_download", download)
        remote = fetch("some/model", tmp_path / "remote")
    assert (remote.files, remote.commit) == (local.files, COMMIT)
    assert sorted(hub.downloads) == sorted(needed)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_a_pickle_that_would_run_code_is_refused(folder, tmp_path, layout):
    save_weights(folder, {"weight": MakesFolder(tmp_path / "made")}, layout)
    with pytest.raises(
        ShardlineError, match=r"pytorch_model.bin of .* is refused: loading it would run code \(\w+.mkdir"
    ):
        fetch(folder, tmp_path / "fetched")
    assert not (tmp_path / "made").exists()
    assert not (tmp_path / "fetched").exists()


@pytest.mark.parametrize(
    ("write", "why"),
    [
        (lambda folder: None, "has no model.safetensors, no pytorch_model.bin"),
        (lambda folder: (folder / PICKLE).write_text(""), "is damaged"),
        (lambda folder: (folder / PICKLE).write_text("version https://git-lfs"), "is damaged"),
        (lambda folder: torch.save({"model": {}, "step": 3}, folder / PICKLE), "is not a dict of tensors"),
        (lambda folder: (folder / INDEX).write_text("[]"), "has no `weight_map`"),
        (lambda folder: write_index(folder / INDEX, {"a": "absent.safetensors"}), "lacks absent.safetensors"),
        (lambda folder: write_index(folder / INDEX, {"a": "../a.safetensors"}), "in the model's own folder"),
        (lambda folder: write_index(folder / INDEX, {"a": str(folder / "a.safetensors")}), "in the model's own folder"),
        (lambda folder: write_index(folder / INDEX, {"a": "config.json"}), "not a .safetensors file"),
        (lambda folder: write_index(folder / PICKLE_INDEX, {"a": "a/../../a.bin"}), "in the model's own folder"),
    ],
)
def test_unusable_weights_are_refused_in_fetch(project, folder, write, why):
    write(folder)
    snapshot = project.configure(model={"name": str(folder)}).snapshot()
    with pytest.raises(ShardlineError, match=why):
        project.execute("fetch_weights", snapshot, source=snapshot.config.weights_source("tagger").slug)


def test_a_run_from_pickled_weights_is_checked_audited_and_fetched_again_on_a_change(project, tiny_bert, shardline):
    folder = shutil.copytree(tiny_bert, project.root / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    save_weights(folder, state := load_file(tiny_bert / "model.safetensors"), "zip")
    project.configure(model={"name": "base"}, training={"epochs": None, "max_steps": 1})

    def digests():
        slug = project.snapshot().config.weights_source("tagger").slug
        return FetchWeightsJob.from_snapshot(project.snapshot(), slug).local_file_digests

    with contextlib.chdir(project.root):
        assert shardline("check").status == 0
        before = digests()
        project.prepare().train()
        assert shardline("audit", project.files.model, "--verify").status == 0
        save_weights(folder, {key: tensor + 1 for key, tensor in state.items()}, "zip")
        result = shardline("audit", project.files.model, "--verify")
        assert (result.status, PICKLE in result.out) == (1, True)
        assert digests()[PICKLE] != before[PICKLE]
