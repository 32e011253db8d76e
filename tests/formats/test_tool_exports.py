"""Labelled data as annotation tools and spreadsheets save it. exports/ has a made-up file of each kind."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import entity_writers as write
from tests.support import media
from tests.support.formats import read, read_path
from tests.support.language import jsonl
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.labels import read_label_file

EXPORTS = Path(__file__).with_name("exports")
FOUR = ["PER Mira Holt", "LOC Bergen", "ORG Tarn Works", "PER Ivo"]
TWO = FOUR[:2]
PARTY = "🎉 Mira Holt moved to Bergen"


def entities(contents):
    return [f"{span.label} {content.span_text(span)}" for content in contents for span in content.spans]


def warnings(reader):
    return [finding.kind for finding in reader.findings.with_severity("warning")]


def entities_in(folder, name, content, **options):
    contents, errors, _ = read(folder, name, content, **options)
    assert errors == []
    return entities(contents)


@pytest.mark.parametrize(
    ("name", "records", "expected"),
    [
        ("ls-full.json", 3, FOUR),
        ("ls-export.csv", 2, FOUR),
        ("ls-spaced-label.conll", 2, ["Person Name Mira Holt", "LOC Bergen"]),
        ("utf16-with-text.jsonl", 1, TWO),
        ("doccano.zip", 3, [each.replace(" ", " Name ", 1) for each in FOUR]),
        ("prodigy-span-reject.jsonl", 1, ["ANIMAL Otters"]),
        ("ner-annotator.json", 3, FOUR),
        ("webanno.tsv", 1, TWO),
        ("pubtator.txt", 1, ["Disease Gout", "Disease gout", "Disease asthma"]),
        ("kaggle-ner.csv", 2, ["per Mira Holt", "geo Bergen"]),
        ("lists-pandas.csv", 2, TWO),
        ("text-labels-spaced.csv", 2, TWO),
        ("hub-noname.parquet", 2, TWO),
        ("empty-token.conll", 2, ["PER Mira", "LOC Bergen"]),
    ],
)
def test_each_export_gives_its_entities_and_trains_with_no_format_given(project, name, records, expected):
    options = {"tag_names": str(EXPORTS / "label2id.json")} if name.endswith("parquet") else {}
    contents, errors, _ = read_path(EXPORTS / name, **options)
    assert (len(contents), entities(contents), errors) == (records, expected, [])
    project.config["datasets"]["news"] = {"splits": {"train": str(EXPORTS / name)}, **options}
    assert len(project.configure().prepare().train().steps()) == 2


@pytest.mark.parametrize(
    ("name", "samples", "says"),
    [("corpus.tar.gz", 3, "corpus/a.txt"), ("i2d-files", 2, "1 failed download"), ("i2d-emptyshard", 2, "empty file")],
)
def test_the_other_exports_are_valid_and_train(project, shardline, language_models, name, samples, says):
    result = shardline("validate", EXPORTS / name, "--json")
    assert (result.status, result.json["samples"], says in result.out) == (0, samples, True)
    image = {"kind": "multimodal", "image": {"model": str(language_models["vit"]), "tokens": 4}}
    project.config["datasets"]["news"] = {"splits": {"train": str(EXPORTS / name)}}
    project.configure(
        model={"name": str(language_models["llama"])}, task=image if "i2d" in name else {"kind": "causal_lm"}
    )
    assert len(project.prepare().train().steps()) == 2


WORDS = st.sampled_from(
    [
        *("Ana", "None", "NA", "nan", "1990", "O", "TRUE", "text", "U.S.", "it's", "a|b", "=1"),
        *("🎉", "a👍🏽b", "e\u0301te\u0301", "नमस्ते", "Zoë", *'",[_\\-*'),
    ]
)


@st.composite
def sentences(draw):
    pieces = draw(
        st.lists(
            st.tuples(st.sampled_from([None, "PER", "LOC"]), st.lists(WORDS, min_size=1, max_size=3)),
            min_size=1,
            max_size=4,
        )
    )
    words, spans = [], []
    for label, piece in pieces:
        spans += [(label, len(words), len(words) + len(piece))] if label else []
        words += piece
    return words, spans


@pytest.mark.parametrize("name", write.WRITERS)
def test_one_corpus_gives_the_same_entities_in_every_format(tmp_path, name):
    @settings(derandomize=True, max_examples=25)
    @given(st.lists(sentences(), max_size=4), st.booleans())
    def check(others, has_crlf):
        content = write.WRITERS[name](corpus := [write.FIRST, *others])
        if isinstance(content, str):
            content = content.replace("\r\n", "\n").replace("\n", "\r\n" if has_crlf else "\n")
        contents, errors, _ = read(tmp_path, name, content)
        assert errors == []
        assert ["".join(each.words) for each in contents] == ["".join(words) for words, _ in corpus]
        expected = [f"{label} {' '.join(words[start:end])}" for words, spans in corpus for label, start, end in spans]
        assert entities(contents) == expected

    check()


# Offsets


def test_offsets_without_text_are_read_by_whole_words_or_by_the_files_other_records(tmp_path):
    for shift in (0, 1):
        shown = {"text": PARTY, "label": [[2 + shift, 11 + shift, "PER"]]}
        unclear = {"text": "🎉去黄山玩吧", "label": [[2 + shift, 4 + shift, "LOC"]]}
        assert entities_in(tmp_path, "f.jsonl", jsonl([unclear, shown])) == ["LOC 黄山", "PER Mira Holt"]


def test_offsets_that_fit_both_ways_stop_with_the_cause_and_the_setting(tmp_path):
    row = jsonl([{"text": "🎉去黄山玩吧", "label": [[3, 5, "LOC"]]}])
    (error,) = read(tmp_path, "f.jsonl", row)[1]
    assert (error.startswith("f.jsonl:1: "), "UTF-16" in error, "Set `offsets`" in error) == (True, True, True)
    assert [entities_in(tmp_path, "f.jsonl", row, offsets=unit) for unit in ("utf16", "characters")] == [
        ["LOC 黄山"],
        ["LOC 山玩"],
    ]


# Label Studio

ANA, OSLO = (
    {"start": a, "end": b, "text": t, "labels": [n]} for a, b, t, n in ((0, 3, "Ana", "PER"), (7, 11, "Oslo", "LOC"))
)


def task(*annotations, **fields):
    return {"id": 1, "data": {"source": "web", "body": "Ana in Oslo"}, "annotations": list(annotations), **fields}


def prodigy(*rows):
    return jsonl([{"text": "Ana in Oslo", "_input_hash": 1, "_task_hash": 2, "answer": "accept"} | row for row in rows])


def by(annotator, *values, **fields):
    return write.annotation(values, completed_by={"id": annotator, "email": f"{annotator}@lab"}, **fields)


@pytest.mark.parametrize(
    ("annotations", "options", "expected", "disagree"),
    [
        ([by(1, ANA, was_cancelled=True), by(2, OSLO)], {}, ["LOC Oslo"], False),
        ([by(1, ANA, OSLO), by(2, OSLO, ANA)], {}, ["PER Ana", "LOC Oslo"], False),
        ([by(1, ANA, ground_truth=True), by(2, OSLO), by(3, OSLO)], {}, ["PER Ana"], False),
        ([by(1, ANA), by(2, ANA), by(3, OSLO, updated_at="2026")], {}, ["PER Ana"], True),
        ([by(1, ANA, updated_at="2026-02"), by(2, OSLO, updated_at="2026-01")], {}, ["PER Ana"], True),
        ([by(1, ANA), by(2, OSLO)], {"annotator": 1}, ["PER Ana"], False),
        ([by(1, ANA), by(2, OSLO)], {"annotator": "2@lab"}, ["LOC Oslo"], False),
        ([by(1, ANA | {"labels": ["PER", "ORG"]})], {}, ["ORG Ana", "PER Ana"], False),
    ],
)
def test_a_task_gives_one_record_from_its_final_annotation(tmp_path, annotations, options, expected, disagree):
    unannotated = task(by(9, was_cancelled=True), predictions=[write.annotation([ANA])], drafts=[by(1, ANA)])
    content = json.dumps([unannotated, task(*annotations, predictions=[write.annotation([OSLO])]), task()])
    contents, errors, reader = read(tmp_path, "f.json", content, **options)
    assert (len(contents), sorted(entities(contents)), errors) == (1, sorted(expected), [])
    assert (warnings(reader) == ["annotators disagree"], "2 unannotated tasks" in reader.notes[0]) == (disagree, True)


def test_the_flat_exports_have_a_row_for_each_annotation(tmp_path):
    rows = [
        {"id": 1, "annotation_id": 5, "annotator": 1, "body": "Ana in Oslo", "names": [ANA]},
        {"id": 1, "annotation_id": 6, "annotator": 2, "body": "Ana in Oslo", "names": [ANA]},
        {"id": 2, "annotation_id": 7, "annotator": 1, "body": "Rain"},
        {"id": 3, "annotation_id": "", "annotator": "", "body": "Bo waits"},
    ]
    cells = [[*list(row.values())[:4], json.dumps(row["names"]) if "names" in row else ""] for row in rows]
    for name, content in {"min.json": json.dumps(rows), "f.csv": write.as_csv([rows[0], *cells])}.items():
        contents, errors, reader = read(tmp_path, name, content)
        assert (len(contents), entities(contents), errors, warnings(reader)) == (2, ["PER Ana"], [], [])


def test_choices_are_classes_and_other_regions_are_refused(tmp_path):
    choice = {"result": [{"type": "choices", "value": {"choices": ["good"]}}]}
    (content,), errors, _ = read(tmp_path, "f.json", json.dumps([task(choice, data={"text": "Fine"}), task(by(1))]))
    assert (content.text, content.label, errors) == ("Fine", "good", [])
    in_html = {"result": [{"type": "hypertextlabels", "value": {"start": "/p[1]", "end": "/p[1]"}}]}
    assert "'hypertextlabels'" in read(tmp_path, "f.json", json.dumps([task(by(1, ANA)), task(in_html)]))[1][0]


# WebAnno and PubTator

LAYERS = (
    "#FORMAT=WebAnno TSV 3.2\n#T_SP=de.tudarmstadt.ukp.dkpro.core.api.lexmorph.type.pos.POS|PosValue\n"
    "#T_SP=webanno.custom.Names|kind{}\n#T_RL=webanno.custom.Link|BT_webanno.custom.Names\n\n\n"
    "#Text=🎉Oslo-based Bank\n"
    "1-1\t0-12\t🎉Oslo-based\tJJ\tMY\\_ORG[1]\t_\t_\t\n1-1.1\t2-6\tOslo\t_\tLOC[2]\t_\t_\t\n"
    "1-2\t13-17\tBank\tNN\tMY\\_ORG[1]|THING[3]\t_\t_\t\n"
)


def test_webanno_reads_a_custom_layer_with_stacked_spans_and_pieces_of_tokens(tmp_path):
    expected = ["MY_ORG 🎉Oslo-based Bank", "LOC Oslo", "THING Bank"]
    assert entities_in(tmp_path, "f.tsv", LAYERS.format("")) == expected
    assert (
        "`Names.kind` or `Names.note`. Choose one with `layer`" in read(tmp_path, "f.tsv", LAYERS.format("|note"))[1][0]
    )
    assert entities_in(tmp_path, "f.tsv", LAYERS.format("|note"), layer="Names.kind") == expected
    assert "Did you mean 'Names'?" in read(tmp_path, "f.tsv", LAYERS.format(""), layer="Nmaes")[1][0]
    assert "Set `format: webanno`" in read(tmp_path, "f.tsv", LAYERS.format(""), "conll")[1][0]
    assert (
        "f.tsv:9: has a span with no `Names.kind`"
        in read(tmp_path, "f.tsv", LAYERS.format("").replace("LOC", "*"))[1][0]
    )


def test_pubtator_names_the_line_of_an_entity_that_does_not_fit(tmp_path):
    article = '7|t|Fits "plus" here\n7|a|\n7\t0\t11\tFits  plus \tDisease\tD1\n'
    assert entities_in(tmp_path, "f.txt", article) == ['Disease Fits "plus"']
    assert read(tmp_path, "f.txt", article + "7\t1\t4\tFit\tDisease\n")[1][0].startswith("f.txt:4: the Disease")
    assert read(tmp_path, "f.txt", article + "8\t0\t4\tFits\tDisease\n")[1][0].startswith("f.txt:4: is no line")


# Tables and CoNLL

ANA_AND_OSLO = [(["Ana", "left"], [("PER", 0, 1)]), (["Oslo"], [("LOC", 0, 1)])]
PROJECT_EXPORT = ["annotation/a.txt/INITIAL_CAS.tsv", "annotation/a.txt/ana.tsv", "curation/a.txt/CURATION_USER.tsv"]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("f.csv", "sentence_id,words,labels\n0,Ana,B-PER\n0,left,O\n1,Oslo,B-LOC\n", {}),
        ("f.tsv", "doc_id\tsent\tPOS\tword\ttag\na\t1\tN\tAna\tB-PER\na\t1\tV\tleft\tO\nb\t1\tN\tOslo\tB-LOC\n", {}),
        ("f.csv", "token;tag\nAna;B-PER\nleft;O\n;\nOslo;B-LOC\n", {}),
        (
            "f.csv",
            "s,w,t\n1,Ana,1\n1,left,0\n2,Oslo,2\n",
            {"fields": {"sentence": "s", "words": "w", "tags": "t"}, "tag_names": {"O": 0, "B-PER": 1, "B-LOC": 2}},
        ),
        ("f.csv", "tokens,tags\n['Ana' 'left'],[1 0]\n['Oslo'],[2]\n", {"tag_names": ["O", "B-PER", "B-LOC"]}),
        ("f.csv", 'sentence,word_labels\nAna left,"B-PER,O"\nOslo,B-LOC\n', {}),
        ("f.csv", "text,entities\nAna left,\"[(0, 3, 'PER')]\"\nOslo,\"{'entities': [(0, 4, 'LOC')]}\"\n", {}),
        (
            "f.csv",
            "text,spans\nAna left,\"[array([0, 3, 'PER'], dtype=object)]\"\nOslo,\"[[np.int64(0), 4, 'LOC']]\"\n",
            {},
        ),
        ("f.csv", "text,spans\nAna left,\"[['0' '3' 'PER']]\"\nOslo,\"[['0' '4' 'LOC']]\"\n", {}),
        ("f.csv", "text,found\nAna left,\"[[0, 3, 'PER']]\"\nOslo,\"[[0, 4, 'LOC']]\"\n", {}),
        ("f.csv", "Sentence #,Sentence,Tag\n1,Ana left,\"['B-PER', 'O']\"\n2,Oslo,['B-LOC']\n", {}),
        ("f.csv", "text,labels\n['Ana' 'left'],['B-PER' 'O']\n['Oslo'],['B-LOC']\n", {}),
        ("f.csv", "text,labels\nAna left,PER O\nOslo,LOC\n", {"scheme": "IO"}),
        ("f.csv", "sentence,word,label\n1,Ana,PER\n1,left,O\n2,Oslo,LOC\n", {"scheme": "IO"}),
        ("f.csv", "sent_idx,token,bio\n1,Ana,B-PER\n1,left,O\n2,Oslo,B-LOC\n", {}),
        ("f.jsonl", '{"text": "Ana left", "labels": ["B-PER", "O"]}\n{"text": "Oslo", "labels": ["B-LOC"]}', {}),
        ("f.csv", write.label_studio_csv(ANA_AND_OSLO).replace('"[{', '" [{'), {}),
        ("f.tsv", write.webanno(ANA_AND_OSLO).replace("\n1-2", "\n\n1-2"), {}),
        ("f.tar", write.as_tar({"a.conll": write.conll(ANA_AND_OSLO)}, "w"), {}),
        (
            "f.zip",
            write.as_zip(dict.fromkeys(PROJECT_EXPORT, write.webanno(ANA_AND_OSLO)) | {"project.json": "{}"}),
            {},
        ),
        ("f.conll", "Ana N O B-PER\nleft V O O\n\nOslo N O B-LOC\n", {}),
        ("f.conll", "Ana B-PER\n O\nleft O\n\nOslo B-LOC\n", {}),
        (
            "f.xlsx",
            write.as_xlsx(
                notes=[["x"]],
                ours=[
                    ["Title"],
                    [],
                    ["sentence", "word", "tag"],
                    [1, "Ana", "B-PER"],
                    [1.0, 7, "O"],
                    [2, "Oslo", "B-LOC"],
                ],
            ),
            {"sheet": "ours"},
        ),
        (
            "f.xlsx",
            write.as_xlsx(
                about=[["Read me"], ["Exported on Monday"]],
                data=[["sentence", "word", "tag"], [1, "Ana", "B-PER"], [2, "Oslo", "B-LOC"]],
            ),
            {},
        ),
    ],
)
def test_layouts_of_tables(tmp_path, name, content, options):
    contents, errors, _ = read(tmp_path, name, content, **options)
    assert (len(contents), entities(contents), errors) == (2, ["PER Ana", "LOC Oslo"], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.csv", "sentence_id,word,tag\n,Ana,B-PER\n,left,O\n", "nothing shows where a sentence ends"),
        ("f.csv", write.label_studio_csv(ANA_AND_OSLO).replace('"[{', '"[', 1), "f.csv:2 (task 0): has spans in `ner`"),
        ("f.csv", "sentence,word,label\n1,Ana,PER\n1,left,O\n", "set `scheme: IO`"),
        ("f.csv", "sentence,word,label\n1,Ana,1\n1,left,0\n", "name them with `tag_names`"),
        ("f.jsonl", prodigy({"spans": [ANA]}, {"spans": [OSLO]}), "yes-or-no decisions on single spans"),
        ("f.json", json.dumps([task({"result": [{"type": "textarea"}]})]), "only results of the type 'textarea'"),
        ("f.json", json.dumps([task(by(1, ANA | {"text": None}), data={"a": "s3://b/c.txt"})]), "only the address"),
        ("f.csv", "word,tag\nAna,B-PER\nleft,O\n", "nothing shows where a sentence ends"),
        (
            "f.csv",
            "text,label\nAna,B-PER\nleft,O\n",
            "can be read as texts with classes (`holds: labels`), or as words",
        ),
        ("f.csv", "sentence_id,word,tag\n1,a,O\n2,b,O\n3,c,O\n2,d,O\n", "f.csv:5: goes back to the sentence '2'"),
        ("f.csv", "tokens,tags\n['a'],['O']\n['a' ... 'b'],['O' ... 'O']\n", "f.csv:3: has \"['a' ... 'b']\""),
        ("f.csv", "text,labels\nAna left,B-PER O\nTo Oslo now,O B-LOC\n", "f.csv:3: has 3 words but 2 tags"),
        ("f.xlsx", write.as_xlsx(a=[["text"], ["x"]], b=[["text"], ["y"]]), "has the sheets a, b. Choose one"),
        ("f.conll", "Ana B-PER\nleft O\nOslo B-LOC stray\n", "f.conll:3: has 3 columns"),
    ],
)
def test_what_a_table_leaves_open_is_named(tmp_path, name, content, message):
    assert message in read(tmp_path, name, content)[1][0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("f.csv", "text,label,entities,image,series\nA film,B-movie,[],,24\nA shop,E-commerce,[],,25\n"),
        ("f.csv", "sentence,text,label\n1,A film,B-movie\n2,A shop,E-commerce\n"),
        ("f.csv", "id,annotator,annotation_id,text,label\n1,1,1,A film,B-movie\n1,1,2,A shop,E-commerce\n"),
        ("f.jsonl", '{"text": "A film", "label": ["B-movie"]}\n{"text": "A shop", "label": ["E-commerce"]}'),
        ("f.jsonl", prodigy({"accept": ["B-movie"]}, {"label": "E-commerce"}, {"label": "x", "answer": "reject"})),
    ],
)
def test_texts_with_classes_stay_that(tmp_path, name, content):
    contents, errors, _ = read(tmp_path, name, content)
    assert ([each.label for each in contents], errors) == (["B-movie", "E-commerce"], [])


def test_a_type_with_a_space_in_a_file_of_spaces(tmp_path):
    content = "Mira B-Person Name\nHolt I-Person Name\nleft O\n"
    assert entities_in(tmp_path, "f.conll", content) == ["Person Name Mira Holt"]


def test_empty_words_are_kept_as_spaces_and_counted():
    contents, _, reader = read_path(EXPORTS / "empty-token.conll")
    assert (contents[0].words, warnings(reader)) == (["Mira", "left", " ", " ", "today"], ["word with no text"] * 2)


@pytest.mark.parametrize(
    "content",
    [{"B-X": 2, "O": 0, "PAD": -100}, {"2": "B-X", "0": "O"}, {"id2label": {"0": "O", "2": "B-X"}}, ["O", "", "B-X"]],
)
def test_names_of_tags_in_json(tmp_path, content):
    (path := tmp_path / "names.json").write_text(json.dumps(content))
    assert read_label_file(str(path)) == ["O", "", "B-X"]


def test_members_of_a_tar_with_a_second_dot(tmp_path):
    def contents_of(members, **options):
        contents, errors, _ = read_path(media.write_tar(tmp_path / "f.tar", members.items()), **options)
        assert errors == []
        return contents

    assert contents_of({"k.jpg": media.picture(0), "k.outputs.txt": b"Red"})[0].text == "Red"
    turns = contents_of({"k.inputs.txt": b"Why?", "k.outputs.txt": b"So."})[0].messages
    assert [(turn.role, turn.text) for turn in turns] == [("user", "Why?"), ("assistant", "So.")]
    assert contents_of({"k.en.txt": b"Yes", "k.de.txt": b"Ja"}, fields={"text": "de.txt"})[0].text == "Ja"


# Detection


def test_two_formats_that_fit_are_both_named(tmp_path, project):
    with pytest.raises(ShardlineError, match=r"could be tagged words \(`conll`\) or lines of prose \(`text`\)"):
        read(tmp_path, "f.txt", "Her blood type is O\nThe mark that he drew was an O\nIt ends in O\n")
    project.write("data/test.jsonl", '{"text": "a"}\n')
    project.config["datasets"]["news"] = {"splits": {"train": "data/train.tsv", "test": "data/test.jsonl"}}
    with pytest.raises(ShardlineError, match=r"datasets.news.format: .*`jsonl`, but data/train.tsv looks like `conll`"):
        project.configure().snapshot()
    project.config["datasets"]["news"] = {"splits": {"train": "data/trian.tsv"}, "scheme": "BIO"}
    with pytest.raises(ShardlineError, match=r"there is no file or folder data/trian.tsv"):
        project.configure().snapshot()


def test_a_split_called_dev_validates_and_ranks(project):
    splits = project.config["datasets"]["news"]["splits"]
    splits["dev"] = splits.pop("validation")
    project.configure(validation={}, training={"epochs": 1}).prepare_for_snakemake().train().evaluate()
    project.execute("report", run="tagger")
    project.execute("compare")
    assert project.files.validation_log.exists()
    assert "ranked on news/dev" in project.layout.comparison_table("tex").read_text()
