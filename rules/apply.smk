# These rules run a trained model over the datasets of `data.apply_to`.


rule apply_part:
    """Writes the final model's answers to one part of a split, as a Parquet file for each shard."""
    input:
        model=rules.train.output.model,
        metrics=rules.score.output.metrics,
        manifest=rules.convert.output,
        validation=ancient(str(rules.validate.output[0])),
        rerun=pipeline.rerun_marker("apply_part"),
    output:
        run_files.applied_part("{dataset}", "{split}", "{part}"),
    log:
        layout.log("apply_part", "{run}", "{dataset}", "{split}", "{part}"),
    benchmark:
        layout.benchmark("apply_part", "{run}", "{dataset}", "{split}", "{part}")
    conda:
        pipeline.conda_environment
    threads: pipeline.max_threads
    resources:
        **pipeline.resources("apply_part"),
    params:
        job=pipeline.param("apply_part"),
    shell:
        "shardline_stage apply_part run={wildcards.run:q} dataset={wildcards.dataset:q} split={wildcards.split:q}"
        " part={wildcards.part:q} --log {log:q} --cpus {threads}"


rule apply:
    """Links the Parquet files of all parts of a dataset into one folder."""
    input:
        parts=applied_parts,
        rerun=pipeline.rerun_marker("apply"),
    output:
        run_files.applied_manifest("{dataset}"),
    log:
        layout.log("apply", "{run}", "{dataset}"),
    benchmark:
        layout.benchmark("apply", "{run}", "{dataset}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("apply"),
    shell:
        "shardline_stage apply run={wildcards.run:q} dataset={wildcards.dataset:q} --log {log:q}"
