"""Tests the conversion of images, series, graphs and episodes from raw files to shards."""

import io
import json
import re

import datasets
import numpy as np
import pytest
import webdataset
from PIL import Image

from tests.support import media
from tests.support.formats import read_path
from tests.support.hub import serve_dataset
from tests.support.language import use_images, use_rows
from workflow_lib.core import limits
from workflow_lib.core.errors import ShardlineError
from workflow_lib.media.graphs import decode_graph
from workflow_lib.media.images import decode_image
from workflow_lib.shards.tars import read_split


def use_dataset(project, format, splits, **settings):
    project.config["datasets"]["news"] = {"format": format, "splits": splits, **settings}
    return project.configure()


def list_tars(project, split="train"):
    return sorted(map(str, project.layout.shards_dir("news", split).glob("*.tar")))


def read_with_webdataset(urls):
    return list(webdataset.WebDataset(urls, shardshuffle=False))


def read_message_texts(project):
    records = read_split(project.layout.shards_dir("news", "train"))
    return [[message.text for message in record.content.conversation.messages] for record in records]


def test_images_keep_their_bytes_and_load_in_the_stock_reader_whatever_the_parts(make_project):
    one, three = (use_images(make_project(str(n)), {"train": 9}, parts=n, shard_mb=0.002).convert() for n in (1, 3))
    assert len(list_tars(one)) > 2
    assert [open(tar, "rb").read() for tar in list_tars(one)] == [open(tar, "rb").read() for tar in list_tars(three)]  # noqa: SIM115
    originals = sorted(path for path in (one.root / "data/news-train").iterdir() if path.suffix != ".txt")
    samples = read_with_webdataset(list_tars(one))
    assert [sample[path.suffix[1:]] for sample, path in zip(samples, originals, strict=True)] == [
        path.read_bytes() for path in originals
    ]
    decoded = webdataset.WebDataset(list_tars(one), shardshuffle=False).decode("pil").to_tuple("png;jpg", "txt")
    assert [(image.size, text) for image, text in decoded] == [((16, 12), media.colour_of(n)) for n in range(9)]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "file_name;Caption\r\n001.png;a leaf\r\n000.jpg;a brick\r\n"),
        ("captions.jsonl", '{"image": "001.png", "text": "a leaf"}\n{"image": "000.jpg", "text": "a brick"}\n'),
    ],
)
def test_captions_may_be_in_a_table_and_its_images_count_in_its_digest(project, name, table):
    use_images(project, {"train": 2}).write(f"data/news-train/{name}", table)
    assert read_message_texts(project.convert().validate()) == [["a leaf"], ["a brick"]]
    before = project.snapshot().raw
    (project.root / "data/news-train/001.png").write_bytes(media.picture(7))
    assert project.snapshot().raw != before


def test_a_hugging_face_dataset_gives_its_images_and_the_names_of_its_labels(project):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(media.COLOURS)))
    rows = {"image": [{"bytes": media.picture(n), "path": None} for n in range(3)], "label": [0, 1, 2]}
    datasets.Dataset.from_dict(rows, features).save_to_disk(project.root / "saved")
    assert read_message_texts(use_dataset(project, "images", {"train": "saved"}).convert().validate()) == [
        ["red"],
        ["green"],
        ["blue"],
    ]
    assert [sample["png"] for sample in read_with_webdataset(list_tars(project))] == list(map(media.picture, range(3)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("001.png", media.picture(1)[:-60], "cut short or corrupt"),
        ("001.png", b"<html>404</html>", "is no JPEG, PNG"),
        ("001.png", b"", "is empty"),
        ("001.txt", b" \n", "has nothing in `caption`"),
        ("001.txt", None, "has no caption beside it"),
    ],
)
def test_a_bad_image_stops_conversion_by_its_name_or_is_rejected(project, name, content, message):
    path = use_images(project, {"train": 3}).root / "data/news-train" / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ShardlineError, match=rf"data/news-train:2 \(001\.png\): .*{message}"):
        project.convert().validate()
    project.configure({"datasets": {"news": {"on_error": "skip", "max_rejected": 1}}}).convert().validate()
    assert read_message_texts(project) == [["red"], ["blue"]]


def test_an_image_is_decoded_as_a_viewer_shows_it():
    def decoded(image, **options):
        image.save(buffer := io.BytesIO(), "PNG", **options)
        return decode_image(buffer.getvalue())

    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag: rotated by 90 degrees
    assert decoded(Image.new("RGB", (4, 2)), exif=exif).size == (2, 4)
    assert decoded(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert decoded(Image.new("I;16", (1, 1), 32768)).getpixel((0, 0)) == (128, 128, 128)


def test_a_series_keeps_its_channels(project):
    rows = media.series_rows(4)
    use_rows(project, {"train": rows}, format="time_series").convert().validate()
    stored = [np.load(io.BytesIO(sample["ts.npy"])) for sample in read_with_webdataset(list_tars(project))]
    assert [(array.dtype, array.tolist()) for array in stored] == [(np.float32, row["series"]) for row in rows]
    assert read_message_texts(project)[:2] == [["Trend?", "down"], ["Trend?", "up"]]


def test_molecules_and_explicit_graphs_are_stored_without_pickle(project):
    project.write("molecules.csv", "SMILES,description\nCC=O,ethanal\n[Na+],sodium\n")
    use_dataset(project, "graph", {"train": "molecules.csv"}).convert().validate()
    ethanal, sodium = (
        np.load(io.BytesIO(sample["graph.npz"]), allow_pickle=False)
        for sample in read_with_webdataset(list_tars(project))
    )
    assert ethanal["x"].tolist() == [[6, 0, 3, 0], [6, 0, 1, 0], [8, 0, 0, 0]]
    assert ethanal["edge_index"].tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]
    assert (sodium["x"].tolist(), sodium["edge_index"].shape) == ([[11, 1, 0, 0]], (2, 0))

    for field, edges in (("edges", [[0, 1], [2, 0]]), ("edge_index", [[0, 2], [1, 0]])):
        use_rows(project, {"train": [{"nodes": [5, 6, 7], field: edges, "caption": "x"}]}, format="graph").convert()
        assert decode_graph(read_with_webdataset(list_tars(project))[0]["graph.npz"]).edge_index.tolist() == [
            [0, 2],
            [1, 0],
        ]


@pytest.mark.parametrize(
    ("format", "good", "bad", "message"),
    [
        ("time_series", {"series": [1, 2]}, {"series": [1, float("nan")]}, "has nan at [1]"),
        ("time_series", {"series": [1, 2]}, {"series": [1, None]}, "holds a gap"),
        ("time_series", {"series": [1, 2]}, {"series": [[1, 2], [3]]}, "rows of unequal length"),
        ("time_series", {"series": [1, 2]}, {"series": [[1], [2], [3]]}, "set `time_axis: 0`"),
        ("time_series", {"series": [1, 2]}, {"series": "[1. 2. ... 9.]"}, "cut short"),
        ("time_series", {"series": [1, 2]}, {"series": "1,200, 1,300"}, "commas inside its numbers"),
        ("time_series", {"series": [1, 2]}, {"series": [1700000001, 1700000002, 1700000003]}, "all the same"),
        ("graph", {"nodes": [1], "edges": []}, {"nodes": [1, 2]}, "has no `edges`"),
        ("graph", {"graph": {"x": [1], "edges": []}}, {"graph": {"nodes": [1], "links": []}}, "has no `edges`"),
        ("graph", {"nodes": [1], "edges": []}, {"nodes": [1], "edges": 5}, "must be a list"),
        ("graph", {"nodes": [1], "edges": []}, {"nodes": [1, 2, 3], "edges": [[0, 1, 1], [1, 2, 2]]}, "with weights"),
        ("graph", {"nodes": [1], "edges": []}, {"nodes": [1, 2, 3], "edges": [[0, 1, 1]]}, "not pairs"),
        ("graph", {"smiles": "C"}, {"smiles": "C1CC"}, "RDKit cannot read"),
        ("graph", {"smiles": "C"}, {"smiles": "C C"}, "RDKit cannot read"),
        ("graph", {"nodes": [1], "edges": []}, {"nodes": [1, 2], "edges": [[1, 2]]}, "its nodes are 0 to 1"),
        ("graph", {"nodes": [1], "edges": []}, {"nodes": [[1, 2]], "edges": []}, "has nodes of 2 features"),
    ],
)
def test_bad_series_and_graphs_are_named_by_line(project, format, good, bad, message):
    use_rows(project, {"train": [good | {"caption": "a"}, bad | {"caption": "b"}]}, format=format)
    with pytest.raises(ShardlineError, match=rf"news-train\.jsonl:2: .*{re.escape(message)}"):
        project.convert().validate()


def test_splits_of_an_export_may_not_overlap(tmp_path, shardline):
    media.write_export(tmp_path, [2, 2, 2], splits={"train": "0:2", "val": "1:3"})
    assert "gives episode 1 to both 'train' and 'val'" in shardline("validate", tmp_path).err


@pytest.mark.parametrize("features", [None, {"action": None}])
def test_an_export_may_leave_its_features_undescribed(tmp_path, features):
    (media.write_export(tmp_path, [3]) / "meta/info.json").write_text(json.dumps({"features": features}))
    steps, errors, _ = read_path(tmp_path)
    assert (len(steps), errors) == (2, [])


def test_an_episode_past_the_size_limit_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEDIA_BYTES", 10)
    (error,) = read_path(media.write_export(tmp_path, [3]))[1]
    assert "has rows of more than 10 bytes" in error


def episodes_by_shard(project, split):
    return [
        [np.load(io.BytesIO(s["pose.npy"]))[0] for s in read_with_webdataset([tar])]
        for tar in list_tars(project, split)
    ]


def test_an_observation_is_paired_with_the_next_action_and_episodes_stay_whole(project):
    media.write_export(project.root / "export", [4, 1, 7, 2, 3, 3], splits={"train": "0:4", "val": "4:6"})
    use_dataset(
        project, "calvin", {"train": "export", "validation": "export"}, shard_samples=4, parts=2
    ).convert().validate()
    assert episodes_by_shard(project, "train") == [[0] * 3 + [2] * 6, [3]]
    assert episodes_by_shard(project, "validation") == [[4, 4, 5, 5]]
    for sample in webdataset.WebDataset(list_tars(project), shardshuffle=False).decode():
        episode, frame, _ = sample["pose.npy"].astype(int).tolist()
        assert sample["action.npy"].tolist() == [episode, frame + 1]
        assert sample["head.png"] == media.picture(100 * episode + frame)
        assert sample["instruction.txt"] == ("open the drawer", "push")[episode % 2]
    assert "1 stepless episode" in json.loads(project.layout.manifest("news", "train").read_text())["notes"][0]


def test_generated_splits_part_no_episode_and_a_shared_one_is_an_error(project):
    media.write_export(project.root / "export", [4] * 12)
    use_dataset(project, "calvin", {"all": "export"}, divide={"train": 1, "test": 1}).convert().validate()
    (train,), (test,) = (episodes_by_shard(project, split) for split in ("train", "test"))
    assert (sorted(train + test), set(train) & set(test)) == (sorted(list(range(12)) * 3), set())
    with pytest.raises(ShardlineError, match="same episode as"):
        use_dataset(project, "calvin", {"train": "export", "test": "export"}).convert().validate()


def test_a_missing_episode_is_an_error(project):
    (media.write_export(project.root / "export", [3, 3]) / "data/chunk-000/episode_000001.parquet").unlink()
    with pytest.raises(ShardlineError, match=r"episode_000001\.parquet\): is missing"):
        use_dataset(project, "calvin", {"train": "export"}).convert().validate()


def test_a_hub_dataset_of_images_keeps_their_bytes(project):
    pictures = [media.picture(number) for number in range(3)]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b", "c"]))
    rows = [{"image": {"bytes": picture, "path": None}, "label": number} for number, picture in enumerate(pictures)]
    splits = {"train": {"hub": "lab/photos", "split": "train"}}
    project.write("config/config.yaml", json.dumps({"datasets": {"news": {"format": "images", "splits": splits}}}))
    with serve_dataset("lab/photos", datasets.Dataset.from_list(rows, features)) as hub:
        project.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(project.root / "hf"), "NO_PROXY": "127.0.0.1"}
        project.snakemake()
    shard = str(project.layout.shards_dir("news", "train") / "shard-000000.tar")
    stored = [(sample["png"], sample["txt"]) for sample in webdataset.WebDataset(shard, shardshuffle=False)]
    assert stored == list(zip(pictures, [b"a", b"b", b"c"], strict=True))
