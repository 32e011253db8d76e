"""Tests entities from JSON Lines, brat, BMES and Hugging Face datasets, and their groups and generated splits."""

import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.split_reader import open_raw_source
from workflow_lib.shards.tars import read_split

TEXT, WORDS = "Ana Müller left Oslo.", ["Ana", "Müller", "left", "Oslo", "."]
TAGS, TAG_NAMES = ["B-PER", "I-PER", "O", "B-LOC", "O"], ["O", "B-PER", "I-PER", "B-LOC"]
SPANS = [(0, 10, "PER"), (16, 20, "LOC")]
ENTITIES = [("PER", "Ana Müller"), ("LOC", "Oslo")]
DOCCANO = json.dumps({"id": 1, "text": TEXT, "label": SPANS}, ensure_ascii=False)


def read(source, format, **options):
    """Returns each record's entities, and the reader with its records in `reader.records`."""
    reader, _ = open_raw_source(FORMATS.parse({"format": format, "splits": {"train": str(source)}, **options}), source)
    reader.records = list(reader.iter_records())
    return [
        [(span.label, record.content.span_text(span)) for span in record.content.spans] for record in reader.records
    ], reader


def read_jsonl(folder, content, **options):
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    (folder / "f.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder / "f.jsonl", "jsonl", **options)


def list_findings(reader, severity):
    return [str(finding).rpartition("/")[2] for finding in reader.findings.with_severity(severity)]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"tokens": WORDS, "ner_tags": TAGS, "pos_tags": ["N"] * 5}, {}),
        ({"Words": WORDS, "Tags": ["B-PER", "L-PER", "O", "U-LOC", "O"], "text": TEXT}, {}),
        ({"tokens": WORDS, "ner_tags": [1, 2, 0, 3, 0]}, {"tag_names": TAG_NAMES}),
        ({"w": WORDS, "t": TAGS}, {"fields": {"words": "w", "tags": "t"}}),
        ({"W": WORDS, "t": TAGS}, {"fields": {"words": "w", "tags": "T"}}),
        (
            {"words": WORDS, "spans": [{"label": "PER", "start": 0, "end": 2}, {"label": "LOC", "start": 3, "end": 4}]},
            {},
        ),
        ({"text": TEXT, "label": {"LOC": {"Oslo": [[16, 19]]}, "PER": {"Ana Müller": [[0, 9]]}}}, {}),
        ({"text": TEXT, "labels": SPANS}, {}),
        ({"text": TEXT, "entities": [{"label": t, "start_offset": s, "end_offset": e} for s, e, t in SPANS]}, {}),
        ([TEXT, {"entities": SPANS}], {}),
        ({"text": TEXT, "tokens": [{"id": 0}], "ents": [{"start": s, "end": e, "label": t} for s, e, t in SPANS]}, {}),
    ],
)
def test_every_tools_json_reads_alike(tmp_path, row, options):
    entities, reader = read_jsonl(tmp_path, row, **options)
    assert (entities, reader.records[0].content.words, reader.findings.listed) == ([ENTITIES], WORDS, [])


@pytest.mark.parametrize(
    "content",
    [
        f"{DOCCANO}\r\n{DOCCANO}".encode("utf-8-sig"),
        f"\n \n {DOCCANO} \n\n{DOCCANO}\n\n".encode("utf-16"),
        f"[{DOCCANO}, {DOCCANO}]\n",
        json.dumps([json.loads(DOCCANO)] * 2, indent=2),
        f"{json.dumps(json.loads(DOCCANO), indent=2)}\n" * 2,
        json.dumps([[TEXT, {"entities": SPANS}]] * 2),
    ],
)
def test_the_forms_that_people_save_read_alike(tmp_path, content):
    entities, reader = read_jsonl(tmp_path, content)
    assert (entities, reader.findings.listed) == ([ENTITIES] * 2, [])


def test_chinese_goes_by_character_and_keeps_its_spacing(tmp_path):
    row = {"text": "去黄山 CSOL 3号玩", "label": {"LOC": {"黄山": [[1, 2]]}}}
    entities, reader = read_jsonl(tmp_path, row)
    content = reader.records[0].content
    assert (entities, content.words, content.text) == ([[("LOC", "黄山")]], list("去黄山CSOL3号玩"), row["text"])


@given(st.text())
def test_any_running_text_is_kept_to_the_character(text):
    content = TaggedText.from_raw_text(text)
    assert text.startswith(content.text)
    assert not text[len(content.text) :].strip()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{DOCCANO}\n{DOCCANO[:-3]}", "f.jsonl:2: is not JSON"),
        (f"[\n{DOCCANO},\n{{'text': 1}}\n]", "f.jsonl:3: is not JSON"),
        (f"[\n{DOCCANO},\n", "f.jsonl:2: is not JSON"),
        (f"{DOCCANO}\n7", "f.jsonl:2: is '7', not a record"),
        (DOCCANO.encode("cp1252"), "f.jsonl:1: is not utf-8 text"),
        (
            {"text": TEXT, "marks": "none"},
            "f.jsonl:1: has the fields text, marks, and none of them is known to hold ent",
        ),
        ({"text": TEXT, "tokens": WORDS, "spans": SPANS}, "f.jsonl:1: has both `tokens` and `text`"),
        ({"tokens": WORDS, "tags": TAGS, "ner_tags": TAGS}, "f.jsonl:1: has tags in both `ner_tags` and `tags`"),
        ({"tokens": WORDS, "tags": TAGS[:4]}, "f.jsonl:1: has 5 words but 4 tags"),
        ({"tokens": WORDS, "tags": [0] * 5}, "f.jsonl:1: has tags in `tags` that are not names"),
        ({"tokens": WORDS, "tags": [*TAGS[:4], "LOC"]}, "f.jsonl:1, word 5: 'LOC' is not a BIO tag"),
        ({"text": TEXT, "label": [[16, 30, "LOC"]]}, "f.jsonl:1: the LOC from 16 to 30 is empty, or lies outside"),
        ({"text": TEXT, "label": {"LOC": {"Oslo": [[15, 18]]}}}, "f.jsonl:1: the LOC from 15 to 19 covers ' Osl', not"),
        ({"text": TEXT, "label": [[0, 3]]}, "f.jsonl:1: has the entity [0, 3]"),
        ({"tokens": WORDS, "ner_tags": TAGS, "predictions": TAGS}, "f.jsonl:1: has tags in both"),
        ({"text": " ", "label": SPANS}, "f.jsonl:1: has no text"),
        ({"text": "a \ud83d", "label": []}, "f.jsonl:1: holds half of a character"),
        ({"words": WORDS, "spans": SPANS[:1]}, "f.jsonl:1: has the span ['PER', 0, 10] outside its 5 words"),
    ],
)
def test_bad_or_ambiguous_json_names_its_line(tmp_path, content, message):
    errors = list_findings(read_jsonl(tmp_path, content, holds="entities")[1], "error")
    assert [error[: len(message)] for error in errors] == [message]


def test_empty_and_unaccepted_records_are_left_out_and_counted(tmp_path):
    row = json.loads(DOCCANO) | {"meta": {"patient": 7}}
    rows = [{"text": "", "label": []}, row | {"answer": "reject"}, row | {"answer": "accept"}]
    entities, reader = read_jsonl(tmp_path, "\n".join(map(json.dumps, rows)), group_by="meta.patient")
    assert (entities, reader.records[0].group) == ([ENTITIES], "7")
    assert reader.notes[0].endswith("1 empty record, 1 unaccepted Prodigy record")


def test_sloppy_spans_are_repaired_with_a_warning_or_refused(tmp_path):
    row = {"text": TEXT, "label": [[0, 11, "PER"], [16, 19, "LOC"], [16, 19, "LOC"]]}
    entities, reader = read_jsonl(tmp_path, row)
    assert entities == [[("PER", "Ana Müller"), ("LOC", "Osl")]]
    assert reader.findings.totals == {"ill-formed entity": 2, "entity inside a word": 1}
    assert len(list_findings(read_jsonl(tmp_path, row, ill_formed="fail")[1], "error")) == 2


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.sampled_from(["O", "B-X", "a b c", "", " "]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["start", "end", "label", "X"]), inner),
    max_leaves=8,
)


@given(
    st.lists(
        st.dictionaries(st.sampled_from(["text", "tokens", "tags", "label", "id"]), VALUES), min_size=1, max_size=3
    )
)
def test_any_json_gives_valid_records_or_a_located_error(tmp_path_factory, rows):
    entities, reader = read_jsonl(tmp_path_factory.getbasetemp(), "\n".join(map(json.dumps, rows)))
    empty = sum(row.get("text") in ([], "", " ") or row.get("tokens") in ([], "", " ") for row in rows)
    assert len(entities) >= max(1, len(rows) - empty) or list_findings(reader, "error")[0].startswith("f.jsonl")
    assert not [problem for record in reader.records for problem in record.content.find_problems()]


BRAT_TEXT = "Ana left.\n\nShe has breast and ovarian cancer in Port\nElm.\nThe end.\n"
BRAT = [("PER", ["Ana"]), ("DIS", ["breast", "cancer"]), ("DIS", ["ovarian cancer"]), ("LOC", ["Port", "Elm"])]


def write_brat(folder, annotated=BRAT_TEXT, saved=BRAT_TEXT):
    lines = ["R1\tHas Arg1:T0 Arg2:T1", "#1\tAnnotatorNotes T0\tsure"]
    for number, (label, fragments) in enumerate(BRAT):
        extents = ";".join(
            f"{annotated.index(fragment)} {annotated.index(fragment) + len(fragment)}" for fragment in fragments
        )
        lines.append(f"T{number}\t{label} {extents}\t{' '.join(fragments)}")
    (folder / "note7.txt").write_bytes(saved.encode())
    (folder / "note7.ann").write_text("\n".join(lines))
    (folder / "annotation.conf").write_text("[entities]")
    return folder


@pytest.mark.parametrize("annotated", [BRAT_TEXT, BRAT_TEXT.replace("\n", "\r\n"), f"\ufeff{BRAT_TEXT}"])
@pytest.mark.parametrize("saved", [BRAT_TEXT, "\ufeff" + BRAT_TEXT.replace("\n", "\r\n")])
def test_brat_reads_alike_whatever_happened_to_its_line_ends(tmp_path, annotated, saved):
    entities, reader = read(write_brat(tmp_path, annotated, saved), "brat")
    assert [[(label, " ".join(text.split())) for label, text in record] for record in entities] == [
        [("PER", "Ana")],
        [("DIS", "breast"), ("DIS", "ovarian cancer"), ("DIS", "cancer"), ("LOC", "Port Elm")],
        [],
    ]
    assert [(record.line, record.document) for record in reader.records] == [(1, "note7"), (3, "note7"), (5, "note7")]
    assert reader.notes[0].endswith("2 other annotations, 1 discontinuous span")


def test_brat_faults_and_policies(tmp_path):
    write_brat(tmp_path)
    assert read(tmp_path / "note7.ann", "brat", discontinuous="enclose")[0][1][0] == (
        "DIS",
        "breast and ovarian cancer",
    )
    assert list_findings(read(tmp_path, "brat", discontinuous="fail")[1], "error")[0].startswith("note7.ann:4: the DIS")
    (error,) = read(write_brat(tmp_path, saved=f"Title\n{BRAT_TEXT}"), "brat")[1].findings.with_severity("error")
    assert (error.place[-11:], error.message[:23]) == ("note7.ann:3", "its offsets cover 'Tit'")
    (tmp_path / "other.txt").touch()
    with pytest.raises(ShardlineError, match=r"other\.ann is missing"):
        read(tmp_path, "brat")
    (tmp_path / "other.txt").rename(tmp_path / "OTHER.TXT")
    (tmp_path / "OTHER.ANN").touch()
    with pytest.raises(ShardlineError, match=r"Rename it to OTHER\.ann"):
        read(tmp_path, "brat")


def test_hugging_face_datasets_bring_their_tag_names(tmp_path):
    tags = datasets.Sequence(datasets.ClassLabel(names=TAG_NAMES))
    features = datasets.Features({"tokens": datasets.Sequence(datasets.Value("string")), "ner_tags": tags})
    table = datasets.Dataset.from_dict(
        {"tokens": [WORDS] * 4, "ner_tags": [[1, 2, 0, 3, 0]] * 3 + [[-1] * 5]}, features
    )
    datasets.DatasetDict(train=table.select(range(3))).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    table.to_parquet(tmp_path / "all.parquet")
    assert read(tmp_path / "saved/train", "hf")[0] == [ENTITIES] * 3
    entities, reader = read(tmp_path / "all.parquet", "hf")
    assert (entities, list_findings(reader, "error")[0][:29]) == ([ENTITIES] * 3, "all.parquet:4: has the tag -1")
    with pytest.raises(ShardlineError, match="holds several splits"):
        read(tmp_path / "saved", "hf")
    (tmp_path / "all.parquet").write_bytes((tmp_path / "all.parquet").read_bytes()[:-20])
    assert "is not a whole Arrow or Parquet file" in read(tmp_path / "all.parquet", "hf")[1].findings.listed[0].message


def test_bmes_files_are_checked_against_a_labels_file_where_there_is_one(tmp_path):
    (tmp_path / "train.all.bmes").write_text("去 O\n黄 B-LOC\n山 M-LOC\n市 E-LOC\n\n李 S-NAME\n")
    assert read(tmp_path, "bmes")[0] == [[("LOC", "黄山市")], [("NAME", "李")]]
    (tmp_path / "labels.txt").write_bytes("[PAD]\r\nO\r\nB-LOC\r\nI-LOC \r\n\r\nNAMES\r\n".encode("utf-8-sig"))
    for source in (tmp_path, tmp_path / "train.all.bmes"):
        assert list_findings(read(source, "bmes")[1], "error") == [
            "train.all.bmes:6: 'NAME' is not among the dataset's `labels` (or its labels.txt). Did you mean 'NAMES'?"
        ]


def test_conll_sentences_keep_their_document_and_its_metadata(tmp_path):
    (tmp_path / "f").write_text(
        "# newdoc id = a\n# patient = 7\nx O\n\ny O\n\n# patient = 8\n# doc_id = b\nz O\n\n-DOCSTART- O\n\nv O\n\nw O\n"
    )
    documents = [record.document for record in read(tmp_path / "f", "conll")[1].records]
    assert (documents[:3], documents[3] == documents[4] != "b") == (["a", "a", "b"], True)
    (tmp_path / "same start").write_text("-DOCSTART- O\n\nx O\n\ny O\n\n-DOCSTART- O\n\nx O\n\nz O\n")
    assert len({record.document for record in read(tmp_path / "same start", "conll")[1].records}) == 2
    reader = read(tmp_path / "f", "conll", group_by="patient")[1]
    assert [record.group for record in reader.records] == ["7", "7", "8"]
    assert list_findings(reader, "error")[0].startswith("f:13: has no `patient`")


def use_visits(project, patients, **options):
    rows = (
        {"text": f"Ana{number} came", "label": [[0, 3 + len(str(number)), "PER"]], "patient": number // 4}
        for number in range(4 * patients)
    )
    project.write("data/all.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    project.config["datasets"]["news"] = {"format": "jsonl", "splits": {"all": "data/all.jsonl"}, **options}
    return project.configure()


def test_generated_splits_keep_groups_whole_and_move_no_old_record(project, shardline):
    def divided(patients, **options):
        use_visits(project, patients, divide="6,2,2", group_by="patient", **options).convert().validate()
        folders = {split: project.layout.shards_dir("news", split) for split in ("train", "validation", "test")}
        return {
            record.line: (split, record.group) for split, folder in folders.items() for record in read_split(folder)
        }

    before, after = divided(100), divided(150, parts=2, shard_samples=7)
    assert (sorted(before), len(set(before.values()))) == (list(range(1, 401)), 100)
    assert 0.5 < sum(split == "train" for split, _ in before.values()) / 400 < 0.7
    assert before.items() <= after.items()
    assert json.loads(project.layout.validation_report("news").read_text())["warnings"] == []
    scores = project.configure(training={"epochs": None, "max_steps": 1}).prepare().train().evaluate()["news"]["test"]
    assert (scores["bootstrap"]["unit"], 4 * scores["bootstrap"]["units"]) == ("group", scores["lenient"]["support"])
    gold, predicted = project.layout.shards_dir("news", "test"), project.files.predictions("news", "test")
    del scores["calibration_error"]  # needs the run's validation split
    assert shardline("score", gold, predicted, "--json").json | {"leaked": 0} == scores


def test_an_empty_generated_split_and_a_group_in_two_splits_are_reported(project, caplog):
    with pytest.raises(ShardlineError, match=r"`divide` gives '\w+' nothing"):
        use_visits(project, 1, divide="1,1", group_by="patient").convert().validate()
    project.write("data/later.jsonl", '{"text": "Bo came back", "label": [], "patient": "1"}\n')
    splits = {"train": "data/all.jsonl", "test": "data/later.jsonl"}
    use_visits(project, 2, splits=splits, group_by="patient").convert().validate()
    assert "data/later.jsonl:1: same group as data/all.jsonl:5 (1 of 1 in test also in train)" in caplog.text
