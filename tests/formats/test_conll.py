"""Tests the CoNLL reader on the variants that people save, and on bad input."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.formats import read_path
from workflow_lib.core.tagged_text import Span
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.split_reader import SplitReader

CLEAN = "Ana\tB-PER\nMüller\tI-PER\nleft\tO\n\nOslo\tB-LOC\n.\tO\n"
EXPECTED = [(["Ana", "Müller", "left"], [Span("PER", 0, 2)]), (["Oslo", "."], [Span("LOC", 0, 1)])]


def read(folder, content, **options):
    (folder / "f.tsv").write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = ConllSettings(format="conll", splits={"train": "f.tsv"}, **options)
    reader = SplitReader.from_files(settings, [(folder / "f.tsv", "f.tsv")])
    return [(record.content.words, record.content.spans) for record in reader.iter_records()], reader


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", "\u00a0\n").replace("-PER", "-PER\u200b") + "\x1a",
        "#\tsource\t[2009]\n#no tags here\n#key=value\n" + CLEAN,
        "t1\tAna\tB-PER\nt2\tMüller\tI-PER\nt3\tleft\tO\n\nt4\tOslo\tB-LOC\nt5\t.\tO\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\t", " "),
        CLEAN.replace("\t", "   "),
        CLEAN.replace("\t", " \t "),
        CLEAN.replace("\t", "\t\t"),
        CLEAN.replace("\n", " \n"),
        CLEAN.replace("\n", "\t\n"),
        "\n\n" + CLEAN.replace("\n\n", "\n\n \n\n") + "\n\n",
        "-DOCSTART- -X- O\n\n" + CLEAN,
        "# newdoc\n# text = Ana Müller left\n" + CLEAN,
        CLEAN.replace("\t", "\tNNP\tB-NP\t"),
        "1\tAna\tB-PER\n2\tMüller\tI-PER\n3\tleft\tO\n\n1\tOslo\tB-LOC\n2\t.\tO\n",
        "Ana B-PER\nMüller E-PER\nleft O\n\nOslo S-LOC\n. O\n",
        "Ana B-PER\nMüller L-PER\nleft O\n\nOslo U-LOC\n. O\n",
        "Ana I-PER\nMüller I-PER\nleft O\n\nOslo I-LOC\n. O\n",
        "Ana B-PER\nMüller I-PER\nleft O\n\nOslo S-LOC\n. O\n",
        "1-2\tAnaMüller\t_\n1\tAna\tB-PER\n2\tMüller\tI-PER\n3\tleft\tO\n\n1\tOslo\tB-LOC\n2\t.\tO\n",
        "#begin document (a); part 0\n" + CLEAN + "#end document\n",
    ],
)
def test_the_forms_that_people_save_read_alike(tmp_path, content):
    sentences, reader = read(tmp_path, content)
    assert (sentences, reader.findings.listed) == (EXPECTED, [])


def test_another_encoding_is_named_and_can_be_set(tmp_path):
    _, reader = read(tmp_path, CLEAN.encode("cp1252"))
    assert str(reader.findings.listed[0]).startswith("f.tsv:2: is not utf-8 text")
    assert read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252")[0] == EXPECTED


def test_hashtags_are_words_and_comments_are_counted(tmp_path):
    sentences, reader = read(tmp_path, "# sent_id = 4\n#Velmora\tB-LOC\n#\tO\nwins\tO\n\n# O\nno O\n")
    assert sentences == [(["#Velmora", "#", "wins"], [Span("LOC", 0, 1)]), (["#", "no"], [])]
    assert reader.notes[0].endswith("1 comment")


def test_a_first_word_that_looks_like_a_metadata_comment_is_kept(tmp_path):
    assert read(tmp_path, "#a=b\tB-X\n\n#a=b B-X\n")[0] == [(["#a=b"], [Span("X", 0, 1)])] * 2


def test_tags_may_lack_a_prefix_or_a_type_where_the_config_says_so(tmp_path):
    assert read(tmp_path, re.sub("[BI]-", "", CLEAN), scheme="IO")[0] == EXPECTED
    assert read(tmp_path, "a B\nb I\nc B\nd O\n", entity_type="X")[0][0][1] == [Span("X", 0, 2), Span("X", 2, 3)]


def test_a_spreadsheets_quotes_are_pointed_out(tmp_path):
    assert read(tmp_path, '"\tO\n""""\tO\n"1,000"\tO\n')[1].findings.totals == {"quoted word": 2}


def test_white_space_can_be_a_word_or_part_of_one(tmp_path):
    assert read(tmp_path, "甲 B-ORG\n\u3000 M-ORG\n乙 E-ORG\n")[0] == [(["甲", "\u3000", "乙"], [Span("ORG", 0, 3)])]
    assert read(tmp_path, "甲 B-ORG\n  M-ORG\n乙 E-ORG\n")[0] == [(["甲", " ", "乙"], [Span("ORG", 0, 3)])]
    assert read(tmp_path, "Port Elm\tB-LOC\n\u00a0\tO\n \tO\n")[0] == [
        (["Port Elm", "\u00a0", " "], [Span("LOC", 0, 1)])
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "f.tsv: holds no records"),
        (" \n\n", {}, "f.tsv: holds no records"),
        (CLEAN + "alone\n", {}, "f.tsv:7: has 1 column where the file has 2"),
        (CLEAN + "New York B-LOC\n", {}, "f.tsv:7: has 3 columns where the file has 2"),
        (CLEAN + "\n#hashtag\nx\tO\n", {}, "f.tsv:8: has 1 column"),
        (CLEAN + "x\tX-LOC\n", {}, "f.tsv:7: 'X-LOC' is not a BIO tag"),
        (CLEAN + "x\tLOC\n", {}, "f.tsv:7: 'LOC' is not a BIO tag"),
        (CLEAN + "x\t0\n", {}, "f.tsv:7: '0' is not a BIO tag"),
        (CLEAN + "x\tB-\n", {}, "f.tsv:7: 'B-' is not a BIO tag"),
        (CLEAN * 20 + "x\tS-LOC\n", {}, "f.tsv:121: 'S-LOC' is not a BIO tag"),
        (CLEAN + "x\tB-LCO\n", {"labels": ["PER", "LOC"]}, "f.tsv:7: 'LCO' is not among the dataset's `labels`"),
        (CLEAN + "x\tI-LOC\n", {"ill_formed": "fail"}, "f.tsv:7: 'I-LOC' is not a whole BIO entity"),
        ("a\tB-PER\tB-LOC\n", {}, "f.tsv:1: has tags in columns 2 and 3. Choose one with `tag_column`"),
        ("B-PER\tAna\nO\tleft\n", {}, "f.tsv:1: has its tags in column 1"),
        ("bc/1 0 Ana B-PER\nbc/1 1 has O\nbc/1 2 left O\n", {}, "f.tsv:1: has ids or numbers in column 1 of 4"),
        (CLEAN + "x\tB-PER|B-ORG\n", {}, "f.tsv:7: 'B-PER|B-ORG' is not a BIO tag"),
        (CLEAN + "x\tB-O\n", {}, "f.tsv:7: has an entity of the type O"),
        (CLEAN.replace("\n", "\n\n"), {}, "f.tsv:1: has a blank line after every word"),
        (CLEAN, {"encoding": "cp1252"}, "f.tsv: is UTF-8, but `encoding` is cp1252"),
        ("word\ttag\n" + CLEAN, {}, "f.tsv:1: 'tag' is not a BIO tag (B-TYPE, I-TYPE or O). If this line is a header"),
        ("Ana,B-PER\n", {}, "f.tsv:1: has one column"),
        (CLEAN, {"tag_column": 3}, "f.tsv:1: has 2 columns, but `tag_column` is 3"),
        (b"\x1f\x8b\x08\x00", {}, "f.tsv:1: is compressed, and cut short"),
    ],
)
def test_bad_input_names_its_line(tmp_path, content, options, message):
    _, reader = read(tmp_path, content, **options)
    assert [str(error)[: len(message)] for error in reader.findings.with_severity("error")] == [message]


def test_an_ill_formed_entity_is_repaired_with_a_warning(tmp_path):
    sentences, reader = read(tmp_path, CLEAN + "x\tI-LOC\n")
    assert sentences[1][1] == [Span("LOC", 0, 1), Span("LOC", 2, 3)]
    assert [warning.place for warning in reader.findings.with_severity("warning")] == ["f.tsv:7"]


def test_many_faults_are_counted_but_not_all_listed(tmp_path):
    errors = read(tmp_path, CLEAN * 20 + "x\tBAD\n" * 25)[1].findings.with_severity("error")
    assert (len(errors), errors[-1].message) == (11, "15 more of the kind 'unknown tag'")


SYNTAX = [b"\n", b"\n\n", b"\t", b" ", b"O", b"B-X", b"I-X", b"E-Y", b"#", b"1", b"a", b"\xff", b"\xef\xbb\xbf", b"\r"]


@given(st.binary(max_size=40) | st.lists(st.sampled_from(SYNTAX), max_size=40).map(b"".join))
def test_any_bytes_give_valid_records_or_a_located_error(tmp_path_factory, content):
    sentences, reader = read(tmp_path_factory.getbasetemp(), content)
    errors = reader.findings.with_severity("error")
    assert sentences or errors[0].place.startswith("f.tsv")
    assert all(words and all(words) for words, _ in sentences)


def test_cells_that_are_all_in_quotes_are_named_as_the_cause(tmp_path):
    (tmp_path / "r.tsv").write_text('"Ana"\t"B-PER"\n')
    assert read_path(tmp_path / "r.tsv", "conll")[1][0].endswith(
        "Save the file without quotation marks around its cells."
    )
