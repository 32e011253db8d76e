"""A project folder for a test: through the real commands, or stage by stage in this process."""

import contextlib
import copy
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import torch
import yaml
from safetensors.torch import load_file

from tests.support.models import SAMPLE
from workflow_lib.config.cluster import MemoryRequest
from workflow_lib.config.loading import load_config
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.project import create_project
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.controller.summary import print_results
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.launch.node_staging import stage_node_data
from workflow_lib.stages import train as train_stage
from workflow_lib.stages.jobs import JOB_CLASSES, JobContext, iter_dataset_jobs, iter_run_jobs
from workflow_lib.stages.run_inputs import record_run_inputs
from workflow_lib.training.attempts import Attempt, AttemptOutcome
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.loop import run_rank
from workflow_lib.training.phase_tracker import PhaseTracker
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

BIN = Path(sys.executable).parent
NO_DROPOUT = {"model": {"overrides": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}}}
UNMEASURED = dict.fromkeys(("seconds", "tokens_per_second", "mfu", "peak_memory"), 0)
SENTENCES = {"train": 73, "validation": 9, "test": 14}
"""In steps of 8, an epoch has 10 steps, and its last has one sample."""


def sample_text(split, count, start=0):
    return "".join(f"{block}\n\n" for block in (SAMPLE / f"{split}.tsv").read_text().split("\n\n")[start:][:count])


def easy_text(count, start=0):
    """Distinct sentences whose entities even the tiny model soon learns."""
    numbers = range(start, start + count)
    rows = ([("abc"[n % 3], "B-PER"), ("met", "O"), ("xyz"[n % 2], "B-LOC"), ("q", "B-ORG"), (n, "O")] for n in numbers)
    return "".join("".join(f"{word}\t{tag}\n" for word, tag in row) + "\n" for row in rows)


def merged(base, update):
    result = copy.deepcopy(base)
    for key, value in update.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if nested else value
    return result


def in_this_process(terminated=None, world=None):
    """A launcher that runs the one rank here, without the seconds that starting torch takes."""

    def launch(attempt, launch_spec, progress):
        with stage_node_data(launch_spec, 0, "here", lambda: None) as staged:
            tracker = PhaseTracker(None, 0, launch_spec.placement.watchdog)
            return run_rank(
                attempt,
                launch_spec,
                world or DistributedContext(torch.device("cpu")),
                tracker,
                staged,
                terminated or threading.Event(),
            )

    return launch


def one_step(project):
    """An attempt that is told to end as soon as it starts."""
    (terminated := threading.Event()).set()
    with contextlib.suppress(ShardlineError):
        project.train(in_this_process(terminated))
    assert project.outcomes()[-1] in ("stopped", "finished")
    return project


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def assert_agree(ours, theirs):
    """As the design defines it, and gradient norms too."""
    assert len(ours) == len(theirs) >= 20
    for one, other in zip(ours, theirs, strict=True):
        assert (one["step"], one["batch_digest"]) == (other["step"], other["batch_digest"])
        assert abs(one["loss"] - other["loss"]) < 1e-4, (one, other)
        assert abs(one["grad_norm"] - other["grad_norm"]) < 1e-3 * other["grad_norm"], (one, other)


def assert_same_bits(project, other):
    ours, theirs = project.weights(), other.weights()
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert [step | UNMEASURED for step in project.steps()] == [step | UNMEASURED for step in other.steps()]


class Project:
    def __init__(self, root, model):
        self.root = root
        self.prefix, self.env = [], {}
        create_project(root)
        for split, count in SENTENCES.items():
            self.write(f"data/{split}.tsv", sample_text(split, count))
        self.config = {
            "datasets": {"news": {"format": "conll", "splits": {split: f"data/{split}.tsv" for split in SENTENCES}}},
            "runs": {
                "tagger": {
                    "model": {"name": str(model)},
                    "task": {"kind": "ner"},
                    "data": {"datasets": ["news"]},
                    "batching": {"global_batch_size": 8, "cutoff_len": 128, "workers": 0},
                    "training": {"epochs": 2, "learning_rate": 3e-3},
                    "parallel": {"device": "cpu"},
                }
            },
        }

    @property
    def layout(self):
        return ResultsLayout(
            self.root / self.config.get("results", "results"),
            self.config.get("store") and self.root / self.config["store"],
        )

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        return self.root / name

    def configure(self, top=None, **blocks):
        """Merges `blocks` into the run, and `top` into the whole config."""
        self.config = merged(self.config, merged(top or {}, {"runs": {"tagger": blocks}}))
        self.write("config/config.yaml", yaml.safe_dump(self.config, sort_keys=False))
        return self

    def with_leaks(self):
        """Trains on what is also held out, as a test of overfitting must."""
        return self.configure({"datasets": {name: {"leaks": "warn"} for name in self.config["datasets"]}})

    def with_easy_data(self):
        for index, (split, count) in enumerate(SENTENCES.items()):
            self.write(f"data/{split}.tsv", easy_text(count, start=100 * index))
        return self.configure(training={"epochs": 4, "head_learning_rate": 3e-2})

    def with_plugin(self, **faults):
        """Trains with the task in `faulty.py`, which misbehaves on cue."""
        self.write("faulty.py", Path(__file__).with_name("faulty.py").read_text())
        self.set_faults(**faults)
        return self.configure({"plugins": ["faulty"]}, task={"kind": "faulty_ner"})

    def set_faults(self, **faults):
        self.write("new-faults.json", json.dumps(faults)).replace(self.root / "faults.json")  # a rank may be reading

    # The real commands

    def start(self, program, *arguments):
        """Its output goes to `process.log`."""
        log = self.root / f"{Path(program).name}-{time.monotonic_ns()}.out"
        env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "COLUMNS": "200"} | self.env
        with log.open("w") as file:
            process = subprocess.Popen(
                [*self.prefix, program, *map(str, arguments)],
                cwd=self.root,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        process.log = log
        return process

    def finish(self, process, status=0, seconds=600):
        try:
            process.wait(seconds)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, 9)
        output = process.log.read_text()
        assert process.returncode == status, output
        return output

    def snakemake(self, *arguments, status=0):
        return self.finish(self.start("snakemake", *arguments, "--cores", "2"), status)

    def would_run(self, *arguments):
        """The rules that a dry run lists, each with its wildcards' values."""
        blocks = re.findall(r"^(?:local)?rule (\w+):\n((?: +.*\n)*)", self.snakemake("-n", *arguments), re.MULTILINE)
        jobs = [(rule, re.search(r"wildcards: (.*)", block)) for rule, block in blocks if rule != "all"]
        wanted = r"(?:dataset|split|run)=([^,]+)"
        return {" ".join([rule, *(sorted(re.findall(wanted, match[1])) if match else [])]) for rule, match in jobs}

    def start_stage(self, stage="train"):
        """As its rule's shell line would."""
        with contextlib.chdir(self.root):
            frozen = self.snapshot().save()
        arguments = [frozen, stage, "run=tagger", "--log", f"{stage}.log"]
        return self.start(sys.executable, "-m", "workflow_lib.stages", *arguments)

    # Stage by stage, in this process

    def snapshot(self):
        with contextlib.chdir(self.root):
            return ConfigSnapshot.from_config(load_config(), DigestCache())

    def execute(self, stage, snapshot=None, on_cluster=False, **wildcards):
        snapshot = snapshot or self.snapshot()
        with contextlib.chdir(self.root):
            JOB_CLASSES[stage].from_snapshot(snapshot, **wildcards).execute(
                JobContext(snapshot.layout, on_cluster=on_cluster)
            )

    def parts(self):
        snapshot = self.snapshot()
        jobs = (job for name in snapshot.config.datasets for job in iter_dataset_jobs(snapshot, name))
        return [wildcards for stage, wildcards in jobs if stage == "convert"]

    def fetch(self):
        raw = (file for splits in self.snapshot().raw.values() for files in splits.values() for file in files)
        for sha256 in {file.sha256 for file in raw if file.is_download}:
            self.execute("fetch", sha256=sha256)
        return self

    def convert(self):
        snapshot, parts = self.snapshot(), self.parts()
        for part in parts:
            self.execute("convert", snapshot, **part)
        for dataset, split in dict.fromkeys((part["dataset"], part["split"]) for part in parts):
            self.execute("manifest", snapshot, dataset=dataset, split=split)
        return self

    def validate(self):
        snapshot = self.snapshot()
        for part in self.parts():
            self.execute("validate_part", snapshot, **part)
        for dataset in snapshot.config.datasets:
            self.execute("validate", snapshot, dataset=dataset)
        return self

    def prepare(self, *runs):
        snapshot, done = self.convert().validate().snapshot(), []
        for name in runs or snapshot.config.runs:
            for stage, wildcards in iter_run_jobs(snapshot, name):
                if (
                    stage in ("fetch_weights", "fetch_tokenizer", "encode", "merge_tokens")
                    and (stage, wildcards) not in done
                ):
                    self.execute(stage, snapshot, **wildcards)
                    done.append((stage, wildcards))
            self.execute("plan", snapshot, run=name)
            self.execute("stage", snapshot, run=name)
            with patch("workflow_lib.stages.check_model._check_memory", return_value=MemoryRequest()):  # for speed
                self.execute("check_model", snapshot, run=name)
        return self

    def prepare_for_snakemake(self):
        """What `snakemake prepare` leaves, in a tenth of its time."""
        with contextlib.chdir(self.root):
            snapshot = self.snapshot()
            for run in self.prepare().snapshot().config.runs:
                self.execute("analyze", snapshot, run=run)
                record_run_inputs(snapshot, "plan", run)
        return self

    def train(self, launcher=None, run="tagger"):
        snapshot = self.snapshot()
        with contextlib.chdir(self.root):
            job = JOB_CLASSES["train"].from_snapshot(snapshot, run=run)
            with job.stamp_on_success(snapshot.layout):
                train_stage.train(job, JobContext(snapshot.layout), launcher or in_this_process())
        return self

    def evaluate(self, run="tagger"):
        snapshot = self.snapshot()
        for dataset, split in snapshot.config.predicted_splits(run):
            self.execute("predict", snapshot, run=run, dataset=dataset, split=split)
        self.execute("score", snapshot, run=run)
        return json.loads(self.layout.run(run).metrics.read_text())

    def run_all(self):
        """Runs every stage of every run and baseline, and a run's folds before the run itself."""
        config = self.prepare_for_snakemake().snapshot().config
        for run in sorted(config.runs, key=lambda run: not config.fold_parent(run)):
            self.train(run=run).evaluate(run)
            self.execute("report", run=run)
        for name in config.baselines:
            self.execute("score_baseline", baseline=name)
        self.execute("compare")
        return self

    def summary(self):
        """What `snakemake` prints last."""
        snapshot = self.snapshot()
        with contextlib.chdir(self.root), console.capture() as printed:
            print_results(snapshot, JobGraph(snapshot, DigestCache()))
        return printed.get()

    # What it left

    @property
    def files(self):
        return self.layout.run("tagger")

    @property
    def store(self):
        return RunStore.for_run(self.layout, "tagger")

    def steps(self):
        return list(read_step_log(self.files.step_log))

    def steps_so_far(self):
        return len(list(read_step_log(self.store.step_log_path))) if self.files.plan.exists() else 0

    def weights(self):
        return load_file(self.files.model / "model.safetensors")

    def provenance(self):
        return json.loads((self.files.model / "provenance.json").read_text())

    def attempts(self):
        return Attempt.list_all(self.store.attempts_dir)

    def outcomes(self):
        return [
            AttemptOutcome.read(one.outcome_path).kind if one.outcome_path.exists() else None for one in self.attempts()
        ]
