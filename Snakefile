# Shardline turns raw files into a trained, scored and auditable model. The rules are in rules/.

from snakemake.utils import min_version

from workflow_lib.controller.pipeline import Pipeline
from workflow_lib.core.settings import NAME_PATTERN
from workflow_lib.sources.settings import SPLIT_PATTERN

min_version("9.27")

pipeline = Pipeline(workflow, config)
layout = pipeline.layout
run_files = layout.run("{run}")
shell.prefix(pipeline.shell_prefix())


wildcard_constraints:
    dataset=NAME_PATTERN,
    run=NAME_PATTERN,
    baseline=NAME_PATTERN,
    source=NAME_PATTERN,
    encoding=NAME_PATTERN,
    split=SPLIT_PATTERN,
    part=r"\d+",
    sha256="[0-9a-f]{64}",


include: "rules/common.smk"
include: "rules/fetch.smk"
include: "rules/data.smk"
include: "rules/train.smk"
include: "rules/evaluate.smk"
include: "rules/apply.smk"


rule all:
    default_target: True
    input:
        pipeline.all_targets(),


rule prepare:
    input:
        pipeline.prepare_targets(),


onsuccess:
    pipeline.on_success()


onerror:
    pipeline.on_error()
