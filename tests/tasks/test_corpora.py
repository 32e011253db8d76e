"""Tests real corpora against their published counts and scores."""

import json
import math
import shutil
import statistics

import pytest
import yaml
from transformers import AutoModelForTokenClassification

from tests.support.media import MEDIA_EXAMPLES
from tests.support.tables import covering
from workflow_lib.config.loading import load_config
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.core.digests import digest_file

pytestmark = pytest.mark.corpora

COUNTS = {
    "ncbi-disease/train.tsv": (5432, 136086, 5145),
    "ncbi-disease/devel.tsv": (923, 23969, 787),
    "ncbi-disease/test.tsv": (940, 24497, 960),
    "wnut17/wnut17train.conll": (3394, 62730, 1975),
    "wnut17/emerging.dev.conll": (1009, 15733, 836),
    "wnut17/emerging.test.annotated": (1287, 23394, 1079),
    "resume-ner/train.char.bmes": (3821, 124099, 13440),
    "resume-ner/dev.char.bmes": (463, 13890, 1497),
    "resume-ner/test.char.bmes": (477, 15100, 1630),
}
"""The published numbers of sentences, words and entities in each file."""
ROWS = {
    "chat/alpaca_en_demo.json": (999, "conversation"),
    "chat/glaive_toolcall_en_demo.json": (300, "conversation"),
    "chat/v1_sft_demo.jsonl": (500, "conversation"),
    "chat/dpo_en_demo.json": (299, "preference"),
    "chat/v1_dpo_demo.jsonl": (10, "preference"),
    "text/c4_demo.jsonl": (300, "text"),
}
WNUT_F1 = {
    "uh_ritual": ("41.86", "41.86"),
    "spinningbytes.txt": ("40.78", "41.31"),
    "arcada": ("39.98", "39.98"),
    "drexel_cci": ("26.30", "26.30"),
}


def counts(report):
    return report["samples"], report["tokens"], report["entities"]


@pytest.mark.parametrize("name", COUNTS)
def test_counts_are_the_published_ones(shardline, corpora, name):
    result = shardline("validate", corpora / name, "--json")
    assert (result.status, counts(result.json)) == (0, COUNTS[name])


@pytest.mark.parametrize("name", WNUT_F1)
def test_the_wnut_submissions_score_as_published(shardline, corpora, name):
    folder = corpora / "wnut17"
    scores = shardline("score", folder / "emerging.test.annotated", folder / "submissions" / name, "--json").json
    assert tuple(f"{100 * scores[mode]['f1']:.2f}" for mode in ("lenient", "strict")) == WNUT_F1[name]


@pytest.mark.parametrize(
    "example", sorted({path.stem for path in WORKFLOW_DIR.glob("config/examples/*.yaml")} - set(MEDIA_EXAMPLES))
)
def test_the_examples_are_valid_and_pin_the_published_files(corpora, example):
    for dataset in load_config([WORKFLOW_DIR / f"config/examples/{example}.yaml"]).datasets.values():
        for (source,) in dataset.splits.values():
            if isinstance(source, str):
                assert (WORKFLOW_DIR / source).is_file()
            else:
                (path,) = corpora.glob(f"*/{source.url.rpartition('/')[2]}")
                assert digest_file(path) == source.sha256


@pytest.mark.parametrize("name", ROWS)
def test_every_row_of_the_chat_and_text_files_is_a_record(shardline, corpora, name):
    result = shardline("validate", corpora / name, "--json")
    assert (result.status, result.json["samples"], result.json["holds"]) == (0, *ROWS[name])


@pytest.mark.parametrize(
    "example", covering(["causal-lm", "sft", "dpo", "masked-lm", "span-corruption", "seq2seq", "classification"], "sft")
)
def test_the_language_examples_account_for_every_record_and_train_on_each_file(project, corpora, example):
    config = yaml.safe_load((WORKFLOW_DIR / f"config/examples/{example}.yaml").read_text())
    (run,) = config["runs"].values()
    run["data"]["datasets"] = dict.fromkeys(config["datasets"], 1)
    run["training"] |= {"epochs": None, "max_steps": 3}
    run["batching"] = {"global_batch_size": 1, "cutoff_len": run["batching"]["cutoff_len"] // 2, "workers": 0}
    run["checkpoint"] = {"weights_only": True}
    project.config = config | {"runs": {"tagger": run}, "mirror": str(corpora)}
    store = project.configure().fetch().prepare().train().store
    for reader in store.train_readers:
        left_out = sum(count for issue, count in reader.cache.counts.items() if issue.endswith(", left out"))
        encoded = {source for sample in reader for source in sample.sources}
        records = json.loads(project.layout.validation_report(reader.cache.dataset).read_text())["splits"]["train"][
            "samples"
        ]
        assert len(encoded) + left_out == records
    assert {store.open_sample_reader()(number).cache.dataset for number in store.plan.order} == set(config["datasets"])
    uniform_loss = math.log(store.spec.tokenizer.vocabulary)
    assert 0 < statistics.mean(step["loss"] for step in project.steps()) < 0.7 * uniform_loss, (
        "the weights are pretrained"
    )
    shutil.rmtree(project.layout.root)  # gigabytes


@pytest.mark.parametrize("example", covering(["ncbi-disease", "resume-ner"], "ncbi-disease"))
def test_the_examples_run_from_the_mirror_with_every_entity_scored(project, corpora, example):
    config = yaml.safe_load((WORKFLOW_DIR / f"config/examples/{example}.yaml").read_text())
    (dataset,) = config["datasets"]
    (run,) = config["runs"].values()
    run["model"]["name"] = "google/bert_uncased_L-2_H-128_A-2"
    run["training"] = {"max_steps": 10}
    project.config = config | {"runs": {"tagger": run}, "mirror": str(corpora)}
    project.with_leaks().fetch().prepare().train().evaluate()  # the published counts include the leaked sentences

    expected = [published for name, published in COUNTS.items() if name.startswith(example)]
    report = json.loads(project.layout.validation_report(dataset).read_text())
    assert [counts(split) for split in report["splits"].values()] == expected
    assert project.store.plan.targets.sum() == expected[0][1]
    metrics = json.loads(project.files.metrics.read_text())[dataset]
    assert [scores["lenient"]["support"] for scores in metrics.values()] == [published[2] for published in expected[1:]]
    assert len(project.provenance()["weights"]["commit"]) == 40


def test_the_study_of_the_guide_runs_from_one_config(project, corpora, tiny_bert, tmp_path):
    """With tiny models and two steps. The published tagger is replaced by one with the same labels."""
    config = yaml.safe_load((WORKFLOW_DIR / "config/examples/wnut17-study.yaml").read_text())
    labels = ["O", *(f"{prefix}-{label}" for label in ("PER", "LOC", "ORG", "MISC") for prefix in "BI")]
    tagger = AutoModelForTokenClassification.from_pretrained(tiny_bert, id2label=dict(enumerate(labels)))
    tagger.save_pretrained(shutil.copytree(tiny_bert, tmp_path / "tagger"))
    for name, run in config["runs"].items():
        model, steps = (tmp_path / "tagger", 0) if name == "conll-model" else (tiny_bert, 2)
        run |= {"model": {"name": str(model)}, "training": {"max_steps": steps}, "parallel": {"device": "cpu"}}
        run["batching"] = {"cutoff_len": 128, "workers": 0}
    config["runs"]["curve"]["sweep"] |= {"grid": {"data.datasets.wnut.max_samples": [10, 50]}, "seeds": [0]}
    config["baselines"] = {"uh-ritual": {"wnut": {"test": str(corpora / "wnut17/submissions/uh_ritual")}}}
    project.config = config | {"mirror": str(corpora)}
    project.write("config/config.yaml", yaml.safe_dump(project.config))
    layout = project.fetch().run_all().layout
    pooled = json.loads(layout.run("full").metrics.read_text())["wnut"]["out_of_fold"]
    sizes = [fold["records"] for fold in pooled["folds"]["runs"]]
    assert (len(sizes), max(sizes) - min(sizes) < 10, pooled["lenient"]["support"]) == (5, True, 1975)
    assert r"uh-ritual & -- & " in (latex := layout.comparison_table("tex").read_text())
    assert "$41.86$" in latex
    assert "training samples" in layout.report.read_text()
    assert layout.run("full").label_issues.read_text().count("\n") > 1000
