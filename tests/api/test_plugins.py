"""Runs the plugins of docs/guides/plugins.md in a subprocess, since a name can be registered only once."""

import json
import re
import shutil
import sys

from tests.support.language import sentences
from workflow_lib.controller.project import WORKFLOW_DIR

PAGE = (WORKFLOW_DIR / "docs/guides/plugins.md").read_text()
STAGES = """
import json, pathlib, sys
sys.path.append(sys.argv[1])
from tests.support.project import Project
from workflow_lib.core import code_digests
from workflow_lib.stages.jobs import JOB_CLASSES, base

project = Project.__new__(Project)
project.root, project.config = pathlib.Path.cwd(), {}
metrics = project.prepare().train().evaluate()

def params():
    code_digests.parse_module.cache_clear()
    base._digest_code_files.cache_clear()
    snapshot = project.snapshot()
    part = {"dataset": "reviews", "split": "train", "part": "0"}
    wildcards = {"convert": part, "plan": {"run": "tagger"}, "validate": {"dataset": "reviews"}}
    jobs = {stage: JOB_CLASSES[stage].from_snapshot(snapshot, **given) for stage, given in wildcards.items()}
    return {stage: job.snakemake_param() for stage, job in jobs.items()}

reruns = {}
for name in ("stars_format", "mood_task", "quiet_model"):
    before = params()
    with open(f"{name}.py", "a") as file:
        file.write("EDITED = True\\n")
    reruns[name] = [stage for stage, param in params().items() if param != before[stage]]
print(json.dumps([metrics, reruns]))
"""


def test_the_documented_plugins_train_and_editing_one_reruns_what_it_affects(project, tiny_bert):
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL):
        project.write(name, code)
    project.write("config/config.yaml", re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    project.write("reviews.txt", "".join(f"{'*' * (1 + n % 2)} | {text}\n" for n, text in enumerate(sentences()[:40])))
    config = shutil.copytree(tiny_bert, project.root / "my-model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "quiet_bert"}))

    metrics, reruns = json.loads(
        project.finish(project.start(sys.executable, "-c", STAGES, WORKFLOW_DIR)).splitlines()[-1]
    )
    assert 0 < metrics["reviews"]["test"]["support"] < 40
    assert reruns == {"stars_format": ["convert"], "mood_task": ["plan"], "quiet_model": ["plan"]}
    assert json.loads((project.files.model / "config.json").read_text())["architectures"] == ["QuietClassifier"]


def test_an_installed_entry_point_needs_no_mention_and_its_keys_go_under_extra(project):
    project.write("site/stars_format.py", re.search(r"# stars_format.py\n(.*?)```", PAGE, re.DOTALL)[1])
    project.write("site/stars-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: stars\nVersion: 1\n")
    project.write("site/stars-1.dist-info/entry_points.txt", "[shardline.plugins]\nstars = stars_format\n")
    project.env["PYTHONPATH"] = str(project.root / "site")
    project.write("config/config.yaml", "datasets:\n  a: {format: stars, splits: {train: data}, separator: ;}\n")
    said = project.finish(project.start("shardline", "check"), status=1)
    assert "datasets.a.separator: unknown key for `format: stars`. A plugin's own go under `extra`." in said
