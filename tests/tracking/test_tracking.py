"""Against wandb's offline mode, and a real MLflow server on this machine."""

import json
import socket
import subprocess
import sys

import pytest
from mlflow import MlflowClient
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.project import one_step, wait_for
from workflow_lib.core.processes import kill_process_tree
from workflow_lib.training.steplog import read_step_log

NO_NETWORK = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def mlflow_server(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    port, database = free_port(), f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"
    command = [sys.executable, "-m", "mlflow", "server", database, "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            wait_for(lambda: server.poll() is not None or is_listening(port), "MLflow's server")
            assert server.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            kill_process_tree(server.pid)


def read_offline_records(project):
    """wandb's files are LevelDB logs: blocks of 32 KiB, in which a record may be cut into fragments."""
    for path in sorted(project.layout.tracking_dir.glob("wandb/offline-run-*/*.wandb")):
        content, at, fragments = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            if (left := -at % 32768) and left < 7:
                at += left
                continue
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            fragments, at = fragments + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                yield Record.FromString(fragments)
                fragments = b""


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_a_resumed_training_is_one_run_with_its_config_curves_and_scores(project, mlflow_server):
    project.env = NO_NETWORK | {"MLFLOW_TRACKING_URI": mlflow_server}
    project.configure({"tracking": ["wandb", "mlflow"]}, validation={"every_steps": 10})
    one_step(project.prepare_for_snakemake())
    assert project.finish(project.start("shardline", "track")).endswith("wandb: sent tagger.\nmlflow: sent tagger.\n")
    assert "failed" not in project.snakemake(project.files.metrics.relative_to(project.root))
    assert project.finish(project.start("shardline", "track")).count("nothing new") == 2
    losses = [(step["step"], step["loss"]) for step in project.steps()]
    f1 = json.loads(project.files.metrics.read_text())["news"]["test"]["lenient"]["f1"]

    client = MlflowClient(mlflow_server)
    (run,) = client.search_runs([client.get_experiment_by_name("shardline").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.metrics["news/test/F1"]) == ("tagger", "FINISHED", f1)
    assert (run.data.params["training.learning_rate"], run.data.params["identity"]) == ("3e-3", project.store.identity)
    assert sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "train/loss")) == losses
    validations = [(line["step"], line["loss"]) for line in read_step_log(project.files.validation_log)]
    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "validation/loss")] == validations
    assert len(validations) == 2

    records = list(read_offline_records(project))
    starts = [record.run for record in records if record.HasField("run")]
    assert (len(starts), len({start.run_id for start in starts})) == (2, 1)
    assert as_dict(starts[0].config.update)["training"]["learning_rate"] == 3e-3
    rows = [as_dict(record.history.item) for record in records]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == losses
    assert [row["_step"] for row in rows if row] == list(range(22))
    assert f1 in [as_dict(record.summary.update).get("news/test/F1") for record in records]


@pytest.mark.slow
def test_a_tracker_that_fails_stops_no_training(project):
    project.env = NO_NETWORK | {"MLFLOW_TRACKING_URI": f"http://user:secret@127.0.0.1:{free_port()}"}
    project.configure({"tracking": "mlflow"}, training={"epochs": None, "max_steps": 2}).prepare_for_snakemake()
    output = project.snakemake(project.files.step_log.relative_to(project.root))
    assert (len(project.steps()), "Warning: mlflow failed" in output) == (2, True)
    assert ("secret" in output, "Traceback" in output) == (False, False)
    assert "Error: mlflow failed" in project.finish(project.start("shardline", "track"), status=1)


def test_a_tracker_that_is_not_installed_is_named_before_anything_runs(project, shardline, monkeypatch):
    monkeypatch.chdir(project.configure({"tracking": ["wandb"]}).root)
    monkeypatch.setattr("workflow_lib.config.snapshot.find_spec", lambda name: None)
    assert "wandb is not installed. Run `pip install 'wandb>=" in shardline("status").err
