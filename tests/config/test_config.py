"""Loading a config: its messages, its snapshot, the resources that it asks for, and the digests of code."""

import re
from pathlib import Path

import pytest

from workflow_lib.config.loading import load_config
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.controller.resources import compute_allocation, to_executor_resources
from workflow_lib.core.code_digests import PluginDigests, digest_code
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.stages.jobs import JOB_CLASSES

BASE = """\
datasets:
  news:
    format: conll
    splits: {train: train.tsv}
runs:
  a: &run
    model: {name: some/model}
    task: {kind: ner}
    data: {datasets: [news]}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.tsv").write_text("a\tO\n")

    def load(text):
        path = Path("c.yaml")
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return ConfigSnapshot.from_config(load_config([path]), DigestCache())

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            BASE + "    training: {learning_rte: 1}",
            "c.yaml:10: runs.a.training.learning_rte: unknown key. Did you mean 'learning_rate'?",
        ),
        (BASE + "result: out", "c.yaml:10: result: unknown key. Did you mean 'results'?"),
        (BASE.replace("conll", "conl"), "c.yaml:3: datasets.news.format: 'conl' is not known. Did you mean 'conll'?"),
        (
            BASE.replace("{kind: ner}", "{kind: NER}"),
            "c.yaml:8: runs.a.task.kind: 'NER' is not known. Did you mean 'ner'?",
        ),
        (BASE.replace("{kind: ner}", "ner"), "c.yaml:8: runs.a.task: should be a block"),
        (BASE.replace("    task: {kind: ner}\n", ""), "c.yaml:6: runs.a.task: is required"),
        (
            BASE.replace("[news]", "[new]"),
            "c.yaml:9: runs.a.data.datasets: there is no dataset 'new'. Did you mean 'news'?",
        ),
        (BASE.replace("[news]", "{news: 0}"), "runs.a.data.datasets.news.weight: should be greater than 0"),
        (BASE.replace("{train:", "{test:"), "'news' has no `train` split"),
        (
            BASE.replace("train.tsv", "trian.tsv"),
            "datasets.news.splits.train: there is no file or folder trian.tsv. Did you mean 'train.tsv'?",
        ),
        (
            BASE.replace("train.tsv", "https://example.org/x"),
            "datasets.news.splits.train.0: give a file, a folder, s3://..., or {url",
        ),
        (
            BASE.replace("train.tsv", "{url: 'https://example.org/x'}"),
            "datasets.news.splits.train.0.sha256: is required",
        ),
        (BASE.replace("some/model", "./models/mine"), "runs.a.model.name: there is no folder ./models/mine"),
        (BASE.replace("  a:", "  my run:"), "c.yaml:6: runs.my run: is not a usable name"),
        (
            BASE + "    batching: {global_batch_size: many}",
            "runs.a.batching.global_batch_size: should be a valid integer",
        ),
        (BASE + "    batching: {strategy: pack}", "should be 'packed', 'padded' or 'bucketed', but is 'pack'"),
        (
            BASE + "    training: {epochs: 1, max_steps: 5}",
            "runs.a.training.max_steps: give `epochs` or `max_steps`, not both",
        ),
        (
            BASE + "    parallel: {nodes: 2}\n    staging: {partition_by: local}",
            "runs.a.batching.lanes: `partition_by: local`",
        ),
        (BASE + "    resources: {time: soon}", "runs.a.resources.time: give a time such as 90m"),
        (BASE + "  b: {<<: *run, parallel: {nodes: 2}}", "c.yaml:10: runs.b: would train exactly what 'a' trains"),
        (BASE + "    task: {kind: ner}", "c.yaml:10: runs.a.task: is given twice, first at c.yaml:8"),
        (BASE + "\tx: 1", "c.yaml:10: is not YAML"),
        (BASE + "plugins: [absent]", "plugins: 'absent' cannot be imported"),
        (BASE + "cluster: {setup: modules.sh}", "cluster.setup: there is no file modules.sh"),
        ("", "c.yaml: datasets: is required"),
        ("- a", "c.yaml: must hold keys and values"),
        (b"datasets: \xe9", "c.yaml: cannot be read as YAML"),
    ],
)
def test_a_mistake_names_its_key_and_its_fix(load, text, message):
    with pytest.raises(ShardlineError, match=re.escape(message)):
        load(text)


def test_scalars_follow_yaml_1_2(load):
    text = BASE.replace("some/model}", "some/model, overrides: {layer_norm_eps: 1e-5}}")
    text += "    staging: {partition_by: off}\n    resources: {time: 12:00:00}\n    checkpoint:\n"
    config = load(text + "  2024: {<<: *run, training: {replica: 1}}\n").config
    run = config.runs["2024"]
    assert (run.model.overrides, run.staging.partition_by, run.resources.time) == ({"layer_norm_eps": 1e-5}, "off", 720)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(load, encoding):
    assert load(BASE.replace("\n", "\r\n").encode(encoding)) == load(BASE)


def test_a_saved_snapshot_loads_unchanged_and_its_public_form_holds_no_credential(load):
    source = f"{{url: 'https://me:secret@example.org/x?token=secret', sha256: {'a' * 64}}}"
    snapshot = load(BASE.replace("train.tsv", source) + "    training: {warmup_steps: 3, max_grad_norm: null}")
    assert ConfigSnapshot.load(snapshot.save()).model_dump() == snapshot.model_dump()
    assert "secret" not in f"{snapshot.config.dump_resolved('a')} {snapshot.raw}"


@pytest.mark.parametrize(
    "path",
    [WORKFLOW_DIR / "config/config.yaml", *sorted(WORKFLOW_DIR.glob("config/examples/*.yaml"))],
    ids=lambda path: path.name,
)
def test_the_shipped_configs_load(path, monkeypatch, tmp_path, example_data):
    (tmp_path / "config").symlink_to(WORKFLOW_DIR / "config")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/examples").symlink_to(example_data)
    monkeypatch.chdir(tmp_path)
    assert ConfigSnapshot.from_config(load_config([path]), DigestCache()).config.runs


def test_only_train_and_predict_ask_for_gpus_as_the_run_says(load, tmp_path):
    (tmp_path / "slurm").mkdir()
    site = "account: 4711\ncpu_partition: small\ngpu_partition: big\ngpu_jobs: {time: 2d, qos: long, gpu_type: a100}"
    (tmp_path / "slurm/cluster.yaml").write_text(site)
    snapshot = load(
        BASE + "    parallel: {nodes: 3, ranks_per_node: 4}\n    resources: {gpu_type: h100, memory_gb: 90}"
    )
    keys = ("slurm_partition", "gres", "nodes", "tasks", "runtime", "mem_mb", "qos", "slurm_account")
    requested = {stage: resources_of(snapshot, stage) for stage in ("plan", "train", "predict", "trial")}
    assert {stage: [resources[key] for key in keys] for stage, resources in requested.items()} == {
        "plan": ["small", None, 1, None, 10, 2000, None, "4711"],
        "train": ["big", "gpu:h100:4", 3, 3, 2880, 90000, "long", "4711"],
        "predict": ["big", "gpu:h100:1", 1, None, 2880, 90000, "long", "4711"],
        "trial": ["big", "gpu:h100:4", 3, 3, 20, 90000, "long", "4711"],
    }


def resources_of(snapshot, stage):
    split = {"dataset": next(iter(snapshot.raw)), "split": "train"} if stage == "predict" else {}
    job = JOB_CLASSES[stage].from_snapshot(snapshot, run="a", **split)
    return to_executor_resources(compute_allocation(snapshot, job))


def test_each_kind_of_job_has_its_own_account_partitions_and_flags(load, tmp_path):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/cluster.yaml").write_text(
        "account: 20417\ngpu_partition: [gpu-a, gpu-b]\n"
        "cpu_jobs: {partition: 'short, 7', sbatch: --exclude n1 --mail-type=FAIL}\n"
        "gpu_jobs: {account: lab_gpu, sbatch: ['--reservation=\"a $b\"']}"
    )
    snapshot = ConfigSnapshot.load(load(BASE).save())
    requested = (resources_of(snapshot, stage) for stage in ("plan", "train"))
    assert [[each[f"slurm_{key}"] for key in ("account", "partition", "extra")] for each in requested] == [
        ["20417", "short,7", "--exclude n1 --mail-type=FAIL"],
        ["lab_gpu", "gpu-a,gpu-b", "'--reservation=a $b'"],
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mem=4G", "in place of `--mem`, set `memory_gb`"),
        ("--time 5", "in place of `--time`, set `time`"),
        ("--job-name=x", "remove `--job-name`"),
        ("-x n1", "'-x' is not a long flag"),
        ("--exclude=n1 n2", "'n2' is not a long flag"),
    ],
)
def test_an_sbatch_flag_that_shardline_sets_is_refused(load, flags, message):
    with pytest.raises(ShardlineError, match=f"sbatch.*{message}"):
        load(f"{BASE}cluster: {{cpu_jobs: {{sbatch: {flags}}}}}")


def test_comments_and_docstrings_do_not_change_a_code_digest(tmp_path):
    versions = [
        "def f():\n    return 1\n",
        '"""Doc."""\ndef f():\n    "Doc."\n    return (1)  # why\n',
        "def f():\n    return 2\n",
    ]
    for number, text in enumerate(versions):
        (tmp_path / f"{number}.py").write_text(text)
    plain, commented, changed = (digest_code([tmp_path / f"{number}.py"]) for number in range(3))
    assert plain == commented != changed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_a_plugins_imports_are_followed_in_any_encoding(tmp_path, encoding):
    (tmp_path / "helper.py").write_text("SCALE = 2\n")
    cookie = "# coding: latin-1\n" if encoding == "latin-1" else ""
    (tmp_path / "plugin.py").write_text(f"{cookie}import helper\nNAME = 'caf\xe9'\n", encoding=encoding)
    (tmp_path / "plain.py").write_text("import helper\nNAME = 'caf\xe9'\n", encoding="utf-8")
    expected = digest_code([tmp_path / "plain.py"]), digest_code([tmp_path / "helper.py"])
    assert PluginDigests.from_file(tmp_path / "plugin.py") == expected


def test_a_missing_extra_is_installed_by_its_own_requirement():
    message = missing_extra_message("DeepSpeed", "deepspeed")
    assert re.fullmatch(r"DeepSpeed is not installed\. Run `pip install 'deepspeed>=[\d.]+,<[\d.]+'`", message)
