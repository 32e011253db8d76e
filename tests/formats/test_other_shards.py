"""Tests training in place on shards that other tools wrote, and their validation."""

import glob
import io
import json
import pathlib
import re

import numpy as np
import pytest
import torch
import webdataset

from tests.support import media
from tests.support.formats import read_path
from tests.support.language import use_episodes, use_images
from tests.support.media import image_members, npy, step_members, write_tar
from workflow_lib.api import MultiWebDataset
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.tar_reader import read_tar_samples


def use_shards(project, models, splits, task):
    project.config["datasets"]["news"] = {"format": "webdataset", "splits": splits}
    image = {"image": {"model": str(models["vit"]), "tokens": 4}} if "image" in task else {}
    return project.configure(
        model={"name": str(models["llama"])},
        task={"kind": "multimodal", **task, **image},
        training={"epochs": None, "max_steps": 3},
    )


def test_the_stock_writers_shards_train_in_place_and_no_glob_finds_them(
    project, language_models, monkeypatch, shardline
):
    (folder := project.root / "theirs").mkdir()
    with webdataset.ShardWriter(f"{folder}/part-%03d.tar", maxcount=10, verbose=0) as writer:
        for number in range(40):
            writer.write({"__key__": f"a/{number}", "png": media.picture(number), "txt": media.colour_of(number)})
    splits = {"train": "theirs/part-{000..002}.tar", "test": "theirs/part-003.tar"}
    use_shards(project, language_models, splits, {"image": {}, "max_answer_len": 3})

    def guarded(find):
        def guard(where, *arguments, **options):
            assert not any(name in str(where) for name in ("theirs", "datasets/", "tokens/", "data/")), (
                "glob hangs on DAOS"
            )
            return find(where, *arguments, **options)

        return guard

    for owner, name in ((glob, "iglob"), (pathlib.Path, "glob"), (pathlib.Path, "rglob")):
        monkeypatch.setattr(owner, name, guarded(getattr(owner, name)))
    with pytest.raises(AssertionError, match="DAOS"):
        glob.glob(f"{folder}/*")
    project.configure(training={"max_steps": 60, "learning_rate": 1e-2}).prepare().train()
    scores = project.evaluate()["news"]["test"]
    assert (scores["exact_match"], scores["records"]) == (1, 10)
    assert scores["shuffled_media"]["exact_match"] < 0.7
    assert shardline("validate", folder, "--json").json["samples"] == 40
    assert len(MultiWebDataset({"theirs": folder}, index_dir=project.root / "index")) == 2

    copies = [path for path in project.layout.root.rglob("*.tar") if not path.is_symlink()]
    assert not any(b"\x89PNG" in path.read_bytes() for path in copies)


def saved_by_torch(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def prism_images(root):
    conversation = {
        "conversations": [{"role": "user", "content": "<image>\nHue?"}, {"role": "assistant", "content": "red"}]
    }
    first = image_members(range(4))
    first.insert(2, ("00000000.json", conversation))
    tars = {"shards": write_tar(root / "shards/pix-000000.tar", first)}
    tars["val_shards"] = write_tar(root / "val_shards/pix-000001.tar", image_members(range(4, 8)))
    manifest = {key: [{"name": tar.name, "samples": 4, "size_bytes": tar.stat().st_size}] for key, tar in tars.items()}
    (root / "manifest.json").write_text(json.dumps(manifest))


def prism_flat(root, suffix, payload, text):
    members = [
        (f"{number:09d}.{name}", value)
        for number in range(4)
        for name, value in ((suffix, payload(number)), ("text", text), ("meta.json", {"id": number}))
    ]
    write_tar(root / "data-000000.tar", members)
    (root / "shards.json").write_text(json.dumps({"num_samples": 4, "shards": ["data-000000.tar"]}))


def prism_graph(number):
    edges = torch.tensor([[0, 1], [1, 2], [2, 0]]).T
    return saved_by_torch({"x": torch.tensor([[6.0], [8.0], [number]]), "edge_index": edges, "num_nodes": 3})


PRISM = {
    "image": (prism_images, {"image": {}}, "red<|im_end|>"),
    "series": (
        lambda root: prism_flat(root, "ts.npy", lambda n: npy([[n, 2, 3], [4, 5, 6]]), "Trend? Answer: up"),
        {"series": {}},
        "up<|im_end|>",
    ),
    "graph": (lambda root: prism_flat(root, "graph.pt", prism_graph, "a ring"), {"graph": {}}, "a ring<|im_end|>"),
    "vla": (
        lambda root: write_tar(
            root / "shards/calvin-000000.tar", step_members(0, range(2)) + step_members(1, range(2))
        ),
        {"kind": "vla", "image": {}},
        "0 0",
    ),
}


@pytest.mark.parametrize("layout", PRISM)
def test_prisms_layouts_train(project, language_models, shardline, monkeypatch, layout):
    write, task, trained = PRISM[layout]
    write(project.root / "prism")
    splits = dict.fromkeys(["train", "validation"] if layout == "image" else ["train"], "prism")
    assert use_shards(project, language_models, splits, task).prepare().train().steps()[0]["samples"] == 4
    monkeypatch.chdir(project.root)
    first = min(shardline("peek", "tagger", "--json").json, key=lambda sample: sample["key"])
    assert first["trained_text"] == trained
    assert ".tar:1 (key " in first["source"]
    assert shardline("validate", "prism", "--check-images").status == 0


def test_a_torch_file_is_read_as_data_and_other_objects_are_refused(tmp_path, shardline):
    prism_flat(tmp_path / "plain", "graph.pt", prism_graph, "a ring")
    (batch,) = MultiWebDataset({"g": tmp_path / "plain"}, index_dir=tmp_path / "index", workers=0)
    assert batch.samples[0].graph.edge_index.tolist() == [[0, 1, 2], [1, 2, 0]]
    prism_flat(tmp_path / "odd", "graph.pt", lambda n: saved_by_torch({"x": pathlib.PurePosixPath("a")}), "a ring")
    assert "pickled objects are never loaded" in shardline("validate", tmp_path / "odd").out


def replace_member(members, name, value):
    """Returns the members with one value replaced, or without that member if `value` is None."""
    return [
        (member, value if member == name else old) for member, old in members if member != name or value is not None
    ]


IMAGES, STEPS = image_members(range(3)), step_members(7, range(3))
SERIES = [("a.ts.npy", npy([1, 2])), ("a.txt", "up"), ("b.ts.npy", npy([2, 1])), ("b.txt", "down")]
DAMAGE = {
    "not adjacent": ([*IMAGES[:3], *IMAGES[4:], IMAGES[3]], "00000001", "must be adjacent"),
    "duplicate key": ([*IMAGES[:4], *IMAGES[2:]], "00000001", "keys must be unique"),
    "missing text": (replace_member(IMAGES, "00000001.txt", None), "00000001", "has nothing in"),
    "empty text": (replace_member(IMAGES, "00000001.txt", " "), "00000001", "has nothing in"),
    "missing image": (replace_member(IMAGES, "00000001.png", None), "00000001", "has no image"),
    "empty image": (replace_member(IMAGES, "00000001.png", b""), "00000001", "is empty"),
    "bad json": ([*IMAGES, ("00000002.json", "{")], "00000002", "is not JSON"),
    "series of three axes": (replace_member(SERIES, "b.ts.npy", npy([[[1]]])), "b", "has the shape (1, 1, 1)"),
    "infinite series": (replace_member(SERIES, "b.ts.npy", npy([1, np.inf])), "b", "not a finite"),
    "pickled series": (replace_member(SERIES, "b.ts.npy", npy([{}], object)), "b", "not a whole .npy"),
    "short action": (replace_member(STEPS, "ep000007_s0001.action.npy", npy([1])), "ep000007_s0001", "an action of 1"),
    "NaN pose": (
        replace_member(STEPS, "ep000007_s0001.pose.npy", npy([1, np.nan, 1])),
        "ep000007_s0001",
        "not a finite",
    ),
    "missing camera": (replace_member(STEPS, "ep000007_s0001.wrist.jpg", None), "ep000007_s0001", "camera `wrist`"),
    "gap in an episode": (step_members(7, [0, 2]), "ep000007_s0002", "where step 1 belongs"),
    "episode from another shard": (step_members(7, [4, 5]), "ep000007_s0004", "crosses shards"),
}


def errors_of(result):
    assert result.status == 1
    return [f"{error['place']}: {error['message']}" for error in result.json["errors"]]


@pytest.mark.parametrize("kind", DAMAGE)
def test_each_kind_of_damage_is_named_by_shard_and_key(tmp_path, shardline, kind):
    members, key, message = DAMAGE[kind]
    write_tar(tmp_path / "bad.tar", members)
    errors = errors_of(shardline("validate", tmp_path, "--json"))
    assert any("bad.tar" in error and f"key {key}" in error and message in error for error in errors), errors


@pytest.mark.parametrize(
    "damage",
    [lambda tar: tar[:3700], lambda tar: tar[:4096], lambda tar: tar[:4096] + b"junk" + tar[4100:]],
    ids=["cut in a member", "cut between members", "corrupt header"],
)
def test_a_cut_or_corrupt_tar_is_found_among_valid_ones_in_parallel(tmp_path, shardline, damage):
    tars = [write_tar(tmp_path / f"{n}.tar", image_members(range(3 * n, 3 * n + 3))) for n in range(3)]
    assert shardline("validate", tmp_path, "--json", "--jobs", 2).json["samples"] == 9
    tars[1].write_bytes(damage(tars[1].read_bytes()))
    (error,) = errors_of(shardline("validate", tmp_path, "--json", "--jobs", 2))
    assert "1.tar, key 0000000" in error
    assert "cut short or corrupt" in error


def test_a_full_decode_is_on_request_and_keys_must_differ_between_shards(tmp_path, shardline):
    write_tar(tmp_path / "a.tar", replace_member(IMAGES, "00000001.png", media.picture(1)[:-60]))
    assert shardline("validate", tmp_path).status == 0
    (error,) = errors_of(shardline("validate", tmp_path, "--json", "--check-images"))
    assert "a.tar:2 (key 00000001): its image is cut short" in error
    write_tar(tmp_path / "b.tar", image_members([2]))
    assert "b.tar, key 00000002: is also in" in errors_of(shardline("validate", tmp_path, "--json"))[0]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ([{"name": "a.tar", "samples": 4}], "a.tar: holds 3 samples; the manifest says 4"),
        ([{"name": "a.tar", "size_bytes": 5}], "bytes; the manifest says 5"),
        ([{"name": "a.tar", "sha256": "0" * 64}], "a.tar: has other bytes than the manifest's sha256"),
        (["a.tar", "b.tar"], "b.tar: is in the manifest but not on disk"),
        ([], "a.tar: is not in the manifest"),
        ({"shards": ["a.tar"], "num_samples": 9}, "promises 9 samples, but its tars hold 3"),
        ({"shards": ["a.tar"], "num_shards": 2}, "promises 2 shards, but lists 1"),
        ({"shards": ["a.tar"], "val_shards": ["b.tar"]}, "val_shards/b.tar: is in the manifest but not on disk"),
    ],
)
def test_tars_must_match_their_manifest(project, shardline, manifest, message):
    folder = write_tar(project.root / "theirs/a.tar", IMAGES).parent
    (folder / "manifest.json").write_text(json.dumps(manifest if isinstance(manifest, dict) else {"shards": manifest}))
    (error,) = errors_of(shardline("validate", folder, "--json"))
    assert message in error
    assert_refused_everywhere(project, message)


def assert_refused_everywhere(project, message):
    project.config["datasets"]["news"] = {"format": "webdataset", "splits": {"train": "theirs"}}
    with pytest.raises(ShardlineError, match=re.escape(message.rpartition("tar: ")[2])):
        project.configure().convert().validate()
    with pytest.raises(ShardlineError, match=re.escape(message.rpartition("tar: ")[2])):
        MultiWebDataset({"a": project.root / "theirs"}, index_dir=project.root / "index")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (image_members([2]), "b.tar, key 00000002: is also in"),
        ([("x.txt", "text alone")], "Give all files the same fields"),
        ([("x.txt", "a caption"), ("x.ppm", b"P6")], "has a .ppm, which is not read"),
        ([*image_members([9]), ("00000009.ts.npy", npy([1, 2]))], "has both image and series"),
    ],
)
def test_the_workflow_and_the_loader_refuse_what_validate_does(project, shardline, second, message):
    write_tar(project.root / "theirs/a.tar", IMAGES)
    write_tar(project.root / "theirs/b.tar", second)
    assert message in errors_of(shardline("validate", project.root / "theirs", "--json"))[0]
    assert_refused_everywhere(project, message)


@pytest.mark.parametrize("kind", ["joined with cat", "zeroed header", "unfilled copy"])
def test_a_tar_whose_end_marker_comes_early_is_an_error(tmp_path, shardline, kind):
    original = (tar := write_tar(tmp_path / "a.tar", image_members(range(12)))).read_bytes()
    third = list(read_tar_samples(tar))[2].offset
    damaged = {
        "joined with cat": original + original,
        "zeroed header": original[:third] + bytes(1024) + original[third + 1024 :],
        "unfilled copy": original[:third].ljust(len(original), b"\0"),
    }
    tar.write_bytes(damaged[kind])
    assert "readers stop at byte" in errors_of(shardline("validate", tmp_path, "--json"))[0]


def test_a_cameras_key_in_a_samples_json_does_not_make_it_a_robot_step(tmp_path):
    members = [("a.png", media.picture(0)), ("a.json", {"caption": "red", "cameras": ["front"]})]
    (content,), errors, _ = read_path(write_tar(tmp_path / "a.tar", members))
    assert (content.kind, content.text, errors) == ("images", "red", [])


def test_a_caption_among_robot_steps_is_a_located_error(tmp_path):
    steps, (error,), _ = read_path(write_tar(tmp_path / "a.tar", [*STEPS, *IMAGES[:2]]))
    assert len(steps) == 3
    assert error.startswith("a.tar:4 (key 00000000): has no image from the camera")


def test_no_shards_is_an_error(tmp_path, shardline, project):
    (empty := project.root / "empty").mkdir()
    assert "holds no .tar shards" in errors_of(shardline("validate", empty, "--json"))[0]
    project.config["datasets"]["news"] = {"format": "webdataset", "splits": {"train": "empty"}}
    with pytest.raises(ShardlineError, match="empty holds no webdataset files"):
        project.configure().snapshot()


def test_our_own_media_shards_are_checked_member_by_member_and_serve_another_project(project, shardline, tmp_path):
    folder = use_images(project, {"train": 3}).convert().layout.shards_dir("news", "train")
    (batch,) = MultiWebDataset({"ours": folder}, index_dir=tmp_path / "index", workers=0)
    assert sorted((sample.text, sample.images[0].size) for sample in batch.samples)[0] == ("blue", (16, 12))
    tar = folder / "shard-000000.tar"
    tar.write_bytes(tar.read_bytes().replace(media.picture(1), media.picture(1)[:-30] + bytes(30)))
    assert "key 000000001: its member .png is not what" in errors_of(shardline("validate", folder, "--json"))[1]

    use_episodes(project, {"train": 4}).convert()
    members = [(f"{s.key}.{suffix}", m.read()) for s in read_tar_samples(tar) for suffix, m in s.members.items()][:-6]
    write_tar(tar, members)
    assert any("ends after 3 of its 4 steps" in error for error in errors_of(shardline("validate", folder, "--json")))


@pytest.mark.parametrize("names", [("train/a.tar", "eval/b.tar"), ("a.tar", "val/b.tar")])
def test_a_folder_with_one_split_and_other_tars_is_not_read_whole(project, names):
    for number, name in enumerate(names):
        write_tar(project.root / "theirs" / name, image_members(range(4 * number, 4 * number + 4)))
    assert_refused_everywhere(project, "tars outside that split")
