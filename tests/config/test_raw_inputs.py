"""How a split's sources become a list of hashed files."""

import hashlib
from pathlib import Path

import pytest

from workflow_lib.checks.run_checks import check_config
from workflow_lib.cli.dataset_options import build_dataset_settings
from workflow_lib.config import raw_inputs
from workflow_lib.config.loading import document_from_dict, parse_config
from workflow_lib.config.problems import ConfigError
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.formats.split_reader import validate_raw_source
from workflow_lib.sources import hashing

NAMES = ["web/a.jsonl", "web/b.jsonl", "web/old/c.jsonl", "web/.cache/d.jsonl", "web/.e.jsonl", "x[1]/f.jsonl"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in map(Path, NAMES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"text": "{path}"}}\n')


def describe(source):
    return document_from_dict({"datasets": {"web": {"splits": {"train": source}}}}, "a test")


def resolve(source):
    return ConfigSnapshot.from_config(parse_config(describe(source)), DigestCache())


@pytest.mark.parametrize(
    ("source", "stems"),
    [
        ("web/*.jsonl", "ab"),
        ("~/web/?.jsonl", "ab"),
        ("web/**/*.jsonl", "abc"),
        ("web/**", "abc"),
        ("web/**/*", "abc"),
        ("web/{b,a}.jsonl", "ba"),
        ("*/[af].jsonl", "af"),
        (["web/b.jsonl", "web/*.jsonl", "web/**/*.jsonl", "web/a.jsonl"], "bac"),
        ("x[1]/f.jsonl", "f"),
        ("x[1]/*.jsonl", "f"),
    ],
)
def test_a_pattern_gives_each_visible_file_once_and_shows_the_format(source, stems):
    found = resolve(source)
    files = found.raw["web"]["train"]
    assert ("".join(Path(file.name).stem for file in files), found.config.datasets["web"].format) == (stems, "jsonl")
    assert [file.sha256 for file in files] == [hashlib.sha256(Path(f.name).read_bytes()).hexdigest() for f in files]


@pytest.mark.parametrize(
    ("source", "message"),
    [("web/*.json", r"no file or folder matches web/\*.json"), ("web/{a,z}.jsonl", "no file or folder web/z.jsonl")],
)
def test_a_pattern_that_lacks_a_file_is_an_error(source, message):
    with pytest.raises(ConfigError, match=message):
        resolve(source)


def test_large_files_are_announced_and_hashed_once_even_if_the_config_has_an_error(monkeypatch, capsys):
    monkeypatch.setattr(raw_inputs, "MIN_CACHEABLE_AGE_SECONDS", -1)
    for module in (raw_inputs, hashing):
        monkeypatch.setattr(module, "MIN_ANNOUNCED_BYTES", 1)
    with pytest.raises(ConfigError):
        resolve(["web/*.jsonl", "missing.jsonl"])
    resolve("web")
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("Hashing 2 new or changed files (")
    assert second.startswith("Hashing 1 new or changed file (")


def test_a_pattern_is_validated_without_a_config():
    settings = build_dataset_settings(pattern := Path("web/**/*.jsonl"), None, None)
    assert validate_raw_source(settings, pattern).samples == 3


def test_check_hashes_nothing(monkeypatch):
    monkeypatch.setattr(raw_inputs, "digest_sources", None)
    assert not check_config(describe("web")).problems
