# These input functions say which outputs of which rule a job reads.
#
# An `ancient` input must exist before the job starts, but a change to that input does not rerun the job.
# All rules also have the input `rerun`, a marker file that is newer than the outputs of stale jobs.


def downloads(wildcards):
    # A URL's sha256 is in the job's params. Local files are not inputs: Snakemake takes `{x}` for a wildcard.
    files = [file for file in pipeline.job("convert", wildcards).files if file.is_download]
    paths = expand(rules.fetch.output, sha256=[file.sha256 for file in files])
    return [path if file.is_from_hub else ancient(path) for file, path in zip(files, paths)]


def converted_parts(wildcards):
    return expand(rules.convert.output, part=range(pipeline.job("manifest", wildcards).split.num_parts), **wildcards)


def validate_inputs(wildcards):
    splits = pipeline.job("validate", wildcards).splits
    return {
        "manifests": expand(rules.manifest.output, dataset=wildcards.dataset, split=[split.name for split in splits]),
        "parts": validated_parts(splits),
    }


def validated_parts(splits):
    keys = (key for split in splits for key in split.part_keys())
    return [str(layout.validated_part(*key)) for key in keys]


def token_manifests(encoding, splits):
    return list(map(str, encoding.manifest_paths(layout, *splits)))


def encode_inputs(wildcards):
    job = pipeline.job("encode", wildcards)
    if job.waits_for_dataset:
        marker = expand(rules.validate.output, dataset=wildcards.dataset)
        validation = marker if job.drops_records else ancient(marker)
    else:
        validation = [str(layout.validated_part(*job.part_key)), *validated_parts(job.leak_splits)]
    tokenizer = expand(rules.fetch_tokenizer.output, source=job.encoding.tokenizer.slug)
    return {"tokenizer": tokenizer, "validation": validation}


def encoded_parts(wildcards):
    return expand(rules.encode.output, part=range(pipeline.job("merge_tokens", wildcards).split.num_parts), **wildcards)


def base_run_model(wildcards):
    source = pipeline.job("fetch_weights", wildcards).source
    return expand(rules.train.output.model, run=source.name) if source.is_run else []


def analyze_inputs(wildcards):
    job = pipeline.job("analyze", wildcards)
    return {
        "tokens": token_manifests(job.mixture.encoding, [*job.mixture.splits, *job.held_out_splits]),
        "weights": expand(rules.fetch_weights.output, source=job.root_weights.slug),
    }


def plan_inputs(wildcards):
    job = pipeline.job("plan", wildcards)
    splits, encoding = [*job.mixture.splits, *job.validation_splits], job.mixture.encoding
    return {
        "tokens": token_manifests(encoding, splits),
        "weights": expand(rules.fetch_weights.output, source=job.weights.slug),
        "tokenizer": expand(rules.fetch_tokenizer.output, source=encoding.tokenizer.slug),
        "validations": ancient(expand(rules.validate.output, dataset=job.dataset_names)),
    }


def run_tokenizer(wildcards):
    return expand(rules.fetch_tokenizer.output, source=pipeline.job("train", wildcards).tokenizer_slug)


def shared_training(wildcards):
    # Runs that differ only in how they predict share one training, which the first of those runs performs.
    trainer = pipeline.job("train", wildcards).training_run
    return ancient(expand(rules.train.output.steps, run=trainer)) if trainer != wildcards.run else []


def held_out_tokens(wildcards):
    job = pipeline.job("predict", wildcards)
    return token_manifests(job.encoding, [job.split])


def score_inputs(wildcards):
    job = pipeline.job("score", wildcards)
    datasets = {split.dataset for split in job.splits}
    return {
        "predictions": list(map(str, job.list_predictions(layout))),
        "validations": expand(rules.validate.output, dataset=sorted({*datasets, *job.drops_by_train_dataset})),
    }


def applied_parts(wildcards):
    return list(map(str, pipeline.job("apply", wildcards).inputs(layout)))


def baseline_validations(wildcards):
    return list(map(str, pipeline.job("score_baseline", wildcards).inputs(layout)))


def baseline_scores(wildcards):
    return expand(rules.score_baseline.output.metrics, baseline=pipeline.job("compare", wildcards).baselines)


def run_validations(wildcards):
    return expand(rules.validate.output, dataset=pipeline.job("report", wildcards).datasets)


def run_reports(wildcards):
    return expand(rules.report.output, run=list(pipeline.job("compare", wildcards).tasks))
