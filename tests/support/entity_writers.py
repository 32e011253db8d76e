"""Writes one corpus as each tool would. A corpus is a list of (words, spans), with spans of (type, start, end)."""

import bz2
import csv
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
from pyarrow import parquet

from tests.support.language import jsonl

FIRST = (["🎉", "Mira", "Holt", "left", "Bergen", "."], [("PER", 1, 3), ("LOC", 4, 5)])
"""A sentence that shows a reader the tag scheme and how offsets count."""


def tags_of(words, spans):
    tags = ["O"] * len(words)
    for label, start, end in spans:
        tags[start:end] = [f"B-{label}"] + [f"I-{label}"] * (end - start - 1)
    return tags


def utf16_len(text):
    return len(text.encode("utf-16-le")) // 2


def mentions_of(words, spans, length=len):
    """(start, end, type, text), in the words joined by spaces."""
    return [
        (length(" ".join([*words[:start], ""])), length(" ".join(words[:end])), label, " ".join(words[start:end]))
        for label, start, end in spans
    ]


def as_csv(rows):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


def as_xlsx(**sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
            for cell in sheet[sheet.max_row]:
                cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type  # not a formula
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def as_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_tar(members, mode="w:gz"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(data := content.encode())
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def conll(corpus, line="{}\t{}\n"):
    return "".join("".join(map(line.format, words, tags_of(words, spans))) + "\n" for words, spans in corpus)


def token_rows(corpus):
    return [{"tokens": words, "ner_tags": tags_of(words, spans)} for words, spans in corpus]


def word_rows(corpus, repeats_id):
    rows = [["Sentence #", "Word", "Tag"]]
    for number, (words, spans) in enumerate(corpus):
        pairs = enumerate(zip(words, tags_of(words, spans), strict=True))
        rows += [[f"Sentence: {number}" if repeats_id or not at else None, *pair] for at, pair in pairs]
    return rows


def pairs(corpus):
    return [
        [" ".join(words), {"entities": [each[:3] for each in mentions_of(words, spans)]}] for words, spans in corpus
    ]


def regions(words, spans):
    mentions = mentions_of(words, spans, utf16_len)
    return [{"start": start, "end": end, "text": text, "labels": [label]} for start, end, label, text in mentions]


def annotation(values, **fields):
    return {"result": [{"type": "labels", "from_name": "ner", "value": value} for value in values], **fields}


def label_studio(corpus):
    tasks = [
        {"id": number, "data": {"text": " ".join(words)}, "annotations": [annotation(regions(words, spans))]}
        for number, (words, spans) in enumerate(corpus)
    ]
    return json.dumps(tasks, indent=1)


def label_studio_csv(corpus):
    rows = [
        [n, 1, n, json.dumps(regions(*each)) if each[1] else "", " ".join(each[0])] for n, each in enumerate(corpus)
    ]
    return as_csv([["annotation_id", "annotator", "id", "ner", "text"], *rows])


def webanno(corpus):
    lines, at = ["#FORMAT=WebAnno TSV 3.3", "#T_SP=de.tudarmstadt.ukp.dkpro.core.api.ner.type.NamedEntity|value", ""], 0
    for number, (words, spans) in enumerate(corpus, start=1):
        lines += ["", f"#Text={' '.join(words)}"]
        for index, word in enumerate(words):
            cells = [f"{label}[{number}{start}]" for label, start, end in spans if start <= index < end] or ["_"]
            escaped = "".join(f"\\{char}" if char in "\\[]|_;*" else char for char in word)
            lines.append(f"{number}-{index + 1}\t{at}-{at + utf16_len(word)}\t{escaped}\t{'|'.join(cells)}\t")
            at += utf16_len(word) + 1
    return "\n".join([*lines, ""])


def pubtator(corpus):
    lines = []
    for number, (words, spans) in enumerate(corpus):
        lines += [f"{number}|t|{words[0]}", f"{number}|a|{' '.join(words[1:])}"]
        lines += [f"{number}\t{a}\t{b}\t{text}\t{label}\tD1" for a, b, label, text in mentions_of(words, spans)]
        lines += [f"{number}\tCID\tD1\tD2", ""]
    return "\n".join(lines)


def brat(corpus):
    files = {}
    for number, (words, spans) in enumerate(corpus):
        lines = (f"T{a}\t{label} {a} {b}\t{text}\n" for a, b, label, text in mentions_of(words, spans, utf16_len))
        files |= {f"notes/{number:03}.txt": " ".join(words), f"notes/{number:03}.ann": "".join(lines)}
    return files


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def with_surfaces(corpus):
    return jsonl([{"text": " ".join(words), "spans": regions(words, spans)} for words, spans in corpus])


WRITERS = {
    "tabs.conll": conll,
    "label-studio.conll": lambda corpus: "-DOCSTART- -X- O\n" + conll(corpus, "{} -X- _ {}\n"),
    "conll.xz": lambda corpus: lzma.compress(conll(corpus).encode()),
    "tokens.jsonl": lambda corpus: jsonl(token_rows(corpus)),
    "tokens.jsonl.bz2": lambda corpus: bz2.compress(jsonl(token_rows(corpus)).encode()),
    "tokens.parquet": lambda corpus: as_parquet(token_rows(corpus)),
    "tokens.txt": lambda corpus: "".join(f"{row!r}\n" for row in token_rows(corpus)),
    "pandas.csv": lambda corpus: pd.DataFrame(token_rows(corpus)).to_csv(),
    "datasets.csv": lambda corpus: pd.DataFrame(token_rows(corpus)).map(np.array).to_csv(index=False),
    "spaced.csv": lambda corpus: as_csv([["text", "labels"], *(map(" ".join, r.values()) for r in token_rows(corpus))]),
    "kaggle.csv": lambda corpus: as_csv(word_rows(corpus, repeats_id=False)),
    "words.xlsx": lambda corpus: as_xlsx(words=word_rows(corpus, repeats_id=True)),
    "browser.jsonl": with_surfaces,
    "doccano.zip": lambda corpus: as_zip({"admin.jsonl": with_surfaces(corpus), "unknown.jsonl": '{"text": "x"}'}),
    "ner-annotator.json": lambda corpus: json.dumps({"classes": [], "annotations": [None, *pairs(corpus)]}),
    "spacy.json": lambda corpus: json.dumps(pairs(corpus)),
    "label-studio.json": label_studio,
    "label-studio.csv": label_studio_csv,
    "webanno.tsv": webanno,
    "pubtator.txt": pubtator,
    "brat.tar.gz": lambda corpus: as_tar(brat(corpus)),
}
"""By the name of the file, from which and whose content the format is detected."""
