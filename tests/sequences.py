"""A seeded, model-based test of reruns: `python -m tests.sequences FIRST_SEED COUNT`.

A sequence edits a finished project, deletes some of its files, and fails or kills a stage, once or twice. After one
more `snakemake`, the results must be those of a build from nothing, on the inputs that `State` describes.

Snakemake is the real one. Only its shell is replaced: each stage is forked from a process that has torch imported.
"""

import errno
import hashlib
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import snakemake.cli
import snakemake.shell
import yaml

from tests.support.models import save_tiny_model
from tests.support.project import UNMEASURED, in_this_process, sample_text
from workflow_lib.controller.project import create_project
from workflow_lib.stages import __main__ as stages
from workflow_lib.stages import train

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
PLUGIN = """
from workflow_lib.api import {registry}
from {helper} import VALUE

@{registry}.register("{name}")
class Own({registry}.entries()["{base}"]):
{body}
"""
FORMAT = """
    def reader(self, path, name):
        reader = super().reader(path, name)
        entries = reader.entries
        reader.entries = lambda: iter(list(entries())[VALUE:])
        return reader
"""
TASK = """
    def learner(self, head):
        learner = super().learner(head)
        build = learner.build_model

        def build_model(base):
            model = build(base)
            model.net.dropout.p = VALUE / 10
            return model

        learner.build_model = build_model
        return learner
"""


class State(NamedTuple):
    """Each field picks one of two versions of an input."""

    train: int = 0
    test: int = 0
    labels: int = 0
    format_plugin: int = 0
    task_plugin: int = 0
    weights: int = 0
    tokenizer: int = 0
    learning_rate: int = 0
    parts: int = 0
    leaks: int = 0
    constrained: int = 0
    other_test: int = 0


TRIGGERS = {
    "fetch": ["test"],
    "fetch_weights": ["weights"],
    "fetch_tokenizer": ["tokenizer"],
    **dict.fromkeys(("convert", "manifest", "validate_part"), ("train", "test", "labels", "format_plugin", "parts")),
    **dict.fromkeys(("validate", "encode", "analyze"), ("train", "test", "labels", "other_test", "leaks")),
    "merge_tokens": ["train", "test", "labels", "leaks"],
    **dict.fromkeys(("plan", "stage", "check_model", "trial"), ("train", "task_plugin", "weights", "learning_rate")),
    "train": ["train", "labels", "task_plugin", "weights", "tokenizer", "learning_rate", "constrained"],
    **dict.fromkeys(("predict", "score", "report", "compare"), State._fields),
}
"""For each rule, edits that make it run."""
FAULTS = ("full disk", "job killed", "all terminated", "all killed")


def write_inputs(root, state, models):
    def write(name, text):
        (path := root / name).parent.mkdir(exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)

    write("data/train.tsv", sample_text("train", 12 + 5 * state.train))
    test = sample_text("test", 4) + sample_text("train", 1, start=2 + state.test)  # the last one leaks
    write(f"mirror/{state.test}.tsv", test)
    write("data/other.tsv", sample_text("validation", 3 + state.other_test))
    write("labels.txt", "PER\nLOC\nORG\n" + "EXTRA\n" * state.labels)
    for name, registry, base, body in (("own_format", "FORMATS", "conll", FORMAT), ("own_task", "TASKS", "ner", TASK)):
        write(f"{name}.py", PLUGIN.format(registry=registry, helper=f"{name}_helper", name=name, base=base, body=body))
    write("own_format_helper.py", f"VALUE = {state.format_plugin}" + " " * state.format_plugin)
    write("own_task_helper.py", f"VALUE = {state.task_plugin}" + " " * state.task_plugin)
    shutil.copytree(models / str(state.weights), root / "model", dirs_exist_ok=True)
    tokenizer = json.loads((root / "model/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    if state.tokenizer:
        vocabulary["the"], vocabulary["a"] = vocabulary["a"], vocabulary["the"]
    write("model/tokenizer.json", json.dumps(tokenizer))
    download = {"url": "https://example.org/test.tsv", "sha256": hashlib.sha256(test.encode()).hexdigest()}
    dataset = {
        "format": "own_format",
        "splits": {"train": "data/train.tsv", "test": download},
        "labels": "labels.txt",
        "parts": 1 + state.parts,
        "shard_samples": 5,
        "leaks": ("drop", "warn")[state.leaks],
    }
    run = {
        "model": {"name": "model"},
        "task": {"kind": "own_task", "constrained": bool(state.constrained)},
        "data": {"datasets": ["news"], "evaluate_on": ["other"]},
        "batching": {"global_batch_size": 8, "cutoff_len": 64, "workers": 0},
        "training": {"max_steps": 3, "learning_rate": 1e-2 * (1 + state.learning_rate)},
        "checkpoint": {"every_steps": 1},
        "parallel": {"device": "cpu"},
    }
    datasets = {"news": dataset, "other": {"format": "conll", "splits": {"test": "data/other.tsv"}}}
    config = {"plugins": ["own_format", "own_task"], "mirror": "mirror", "datasets": datasets}
    write("config/config.yaml", yaml.safe_dump(config | {"runs": {"tagger": run}}))


class Fault(NamedTuple):
    rule: str
    kind: str
    writes: int
    """It strikes at this write of a file, or at the job's end if there are fewer."""

    def strike(self):
        Path("struck").touch()
        if self.kind == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self.kind == "job killed":
            os.kill(os.getpid(), signal.SIGKILL)
        os.killpg(0, signal.SIGTERM if self.kind == "all terminated" else signal.SIGKILL)
        if self.kind == "all terminated":  # a training would catch it, save and stop
            raise OSError(errno.EINTR, os.strerror(errno.EINTR))


def forked(work):
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = work()
    except SystemExit as ended:
        status = ended.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status or 0)


def forking_shell(fault):
    class Stage:
        """Stands in for the `Popen` of a rule's shell line."""

        stdout = None

        def __init__(self, command, **_):
            frozen = re.search(r"workflow_lib.stages (\S+)", command)[1]
            self._arguments = [frozen, *shlex.split(re.split(r"; +shardline_(?:stage|launch) ", command)[-1])]
            self.pid = forked(self._run)

        def wait(self):
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

        def _run(self):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sys.argv[1:] = self._arguments
            if not fault or fault.rule != self._arguments[1] or Path("struck").exists():
                return stages.main()
            writes, sync = iter(range(fault.writes)), os.fsync
            os.fsync = lambda file: sync(file) if next(writes, None) is not None else fault.strike()
            status = stages.main()
            return status if Path("struck").exists() else fault.strike()

    return Stage


def run_snakemake(root, fault=None):
    def work():
        os.setsid()
        os.chdir(root)
        log = os.open("snakemake.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.modules["snakemake.shell"].sp = SimpleNamespace(**vars(subprocess) | {"Popen": forking_shell(fault)})
        targets = ["results/runs/tagger/trial.json"] if fault and fault.rule == "trial" else []
        sys.argv[1:] = [*targets, "--cores", "1", "--scheduler", "greedy"]
        snakemake.cli.main(sys.argv[1:])

    status = os.waitstatus_to_exitcode(os.waitpid(pid := forked(work), 0)[1])
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return status


def contents(root):
    """The results, without times. Logs, other caches and other trainings are left out, as `gc` frees those."""
    results, found = root / "results", {}
    identity = json.loads((results / "runs/tagger/plan.json").read_text())["identity"]
    folders = ["datasets", "tokens", "models", "runs", f"store/{identity}/model", f"store/{identity}/scores"]
    for file in [*results.glob("*.*"), *(file for name in folders for file in (results / name).rglob("*"))]:
        name = str(file.relative_to(results))
        if not file.is_file() or "/." in f"/{name}" or file.name in ("basis.json", "trial.json"):
            continue
        content = file.read_bytes()
        if file.name == "provenance.json":
            made = json.loads(content)
            content = [made["identity"], made["plan"], [data["content"] for data in made["datasets"]]]
            content += [made["files"], made["config"]["runs"]["tagger"]["task"]] * name.startswith("runs")
        elif name.startswith("store") and file.suffix == ".json":  # its config is that of the first run to plan it
            content = json.loads(content).get("splits")
        elif file.name == "steps.jsonl":
            content = [json.loads(line) | UNMEASURED for line in content.splitlines()]
        elif file.suffix == ".html":
            content = re.findall(rb'class="main">([\d.]+)<|<code>(\w{16})</code>', content)
        elif file.suffix == ".svg":
            content = re.findall(rb"<text[^>]*>([^<]*)", content)
        found[name] = content
    return found


def delete_something(root, chance):
    results = root / "results"
    files = [path for path in sorted(results.rglob("*")) if path.is_file() and "store" not in path.parts]
    folders = [root / ".snakemake", *(results / name for name in ("datasets", "tokens", "models", "downloads", "runs"))]
    folders += sorted(results.glob("store/*/model"))
    path = chance.choice(
        chance.choice([[each for each in files if not {"logs", "benchmarks"} & set(each.parts)], folders])
    )
    shutil.rmtree(path, ignore_errors=True) if path in folders else path.unlink()
    return f"deleted {path.relative_to(root)}"


class Tester:
    def __init__(self, folder):
        self.folder, self._clean = folder, {}
        self.struck = Counter()
        for number in range(2):
            save_tiny_model(folder / "models" / str(number), "bert", **SIZES | {"intermediate_size": 8 + number})
        self._finished = self.build(State(), "finished")

    def build(self, state, name):
        create_project(root := self.folder / name)
        write_inputs(root, state, self.folder / "models")
        assert run_snakemake(root) == 0, (root / "snakemake.out").read_text()
        self._clean[state] = contents(root)
        return root

    def run(self, seed):
        chance, state, story = random.Random(seed), State(), []
        root = shutil.copytree(self._finished, self.folder / f"seed-{seed}", symlinks=True)
        for rule in [list(TRIGGERS)[seed % len(TRIGGERS)], chance.choice(list(TRIGGERS))][: chance.choice([1, 1, 2])]:
            edits = {chance.choice(TRIGGERS[rule]), *chance.sample(State._fields, chance.randrange(3))}
            if rule == "merge_tokens":  # which only a split of several parts has
                edits = edits - {"parts"} if state.parts else edits | {"parts"}
            state = state._replace(**{name: 1 - getattr(state, name) for name in edits})
            write_inputs(root, state, self.folder / "models")
            story += [f"edited {' and '.join(sorted(edits))}"]
            story += [delete_something(root, chance)] if chance.random() < 0.3 else []
            if rule == "fetch" and not state.test:  # the edits have led back to a file that is already downloaded
                shutil.rmtree(root / "results/downloads", ignore_errors=True)
            fault = Fault(rule, chance.choice(FAULTS), chance.choice([0, 0, 1, 2, 3, 5, 8, 99]))
            status = run_snakemake(root, fault)
            assert (root / "struck").exists(), f"seed {seed}: {rule} never ran, after: {story}"
            assert status != 0, f"seed {seed}: {fault} went unnoticed"
            (root / "struck").unlink()
            self.struck[rule] += 1
            story += [f"{fault.kind} in {rule} at write {fault.writes}"]
        if chance.random() < 0.25:
            write_inputs(root, state := State(), self.folder / "models")
            story += ["undid the edits"]
        story += [delete_something(root, chance)] if chance.random() < 0.3 else []
        assert run_snakemake(root) == 0, f"seed {seed}: {story}\n{(root / 'snakemake.out').read_text()[-3000:]}"
        if state not in self._clean:
            shutil.rmtree(self.build(state, f"clean-{seed}"))
        ours, clean = contents(root), self._clean[state]
        differing = sorted(name for name in ours | clean if ours.get(name) != clean.get(name))
        assert not differing, f"seed {seed}: after {story}, these are not as in a clean build: {differing}"
        shutil.rmtree(root)
        return "; ".join(story)


def import_libraries():
    """Imports what the stages would each take seconds to."""
    import matplotlib.backends.backend_svg
    import torch.distributed.checkpoint
    import torch.utils.tensorboard  # noqa: F401
    import transformers.models.bert.modeling_bert  # noqa: F401

    from workflow_lib.stages import analyze, predict, report, score  # noqa: F401
    from workflow_lib.training.environment import SoftwareInfo

    del matplotlib
    SoftwareInfo.collect()


def main(first, count):
    import_libraries()
    train.launch_nodes = in_this_process()
    train.train.__defaults__ = (train.launch_nodes,)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        tester, failures = Tester(Path(folder)), 0
        for seed in range(first, first + count):
            try:
                print(f"seed {seed}: {tester.run(seed)}", flush=True)
            except AssertionError as error:
                print(f"FAILED {error}", flush=True)
                failures += 1
    print(f"{count - failures} of {count} sequences ended as a clean build. Faults by rule: {dict(tester.struck)}")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
