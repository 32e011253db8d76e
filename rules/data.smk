# From raw files to validated shards and the token cache.


rule convert:
    """One part of a split's raw records, as WebDataset tars."""
    input:
        downloads=downloads,
        rerun=pipeline.rerun_marker("convert"),
    output:
        layout.converted_part("{dataset}", "{split}", "{part}"),
    log:
        layout.log("convert", "{dataset}", "{split}", "{part}"),
    benchmark:
        layout.benchmark("convert", "{dataset}", "{split}", "{part}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources(),
    params:
        job=pipeline.param("convert"),
    shell:
        "shardline_stage convert dataset={wildcards.dataset:q} split={wildcards.split:q} part={wildcards.part:q}"
        " --log {log:q}"


rule manifest:
    """Joins the parts of a split."""
    input:
        parts=converted_parts,
        rerun=pipeline.rerun_marker("manifest"),
    output:
        layout.manifest("{dataset}", "{split}"),
    log:
        layout.log("manifest", "{dataset}", "{split}"),
    benchmark:
        layout.benchmark("manifest", "{dataset}", "{split}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("manifest"),
    shell:
        "shardline_stage manifest dataset={wildcards.dataset:q} split={wildcards.split:q} --log {log:q}"


rule validate_part:
    """Reads one part's shards back."""
    input:
        manifest=rules.manifest.output,
        rerun=pipeline.rerun_marker("validate_part"),
    output:
        report=layout.validated_part("{dataset}", "{split}", "{part}"),
        fingerprints=layout.dedup_hashes("{dataset}", "{split}", "{part}"),
    log:
        layout.log("validate_part", "{dataset}", "{split}", "{part}"),
    benchmark:
        layout.benchmark("validate_part", "{dataset}", "{split}", "{part}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources(),
    params:
        job=pipeline.param("validate_part"),
    shell:
        "shardline_stage validate_part dataset={wildcards.dataset:q} split={wildcards.split:q} part={wildcards.part:q}"
        " --log {log:q}"


rule validate:
    """Judges a dataset. The output is a stamp, so that validation.json outlives a failure."""
    input:
        parts=validated_parts,
        rerun=pipeline.rerun_marker("validate"),
    output:
        layout.validation_marker("{dataset}"),
    log:
        layout.log("validate", "{dataset}"),
    benchmark:
        layout.benchmark("validate", "{dataset}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources(),
    params:
        job=pipeline.param("validate"),
    shell:
        "shardline_stage validate dataset={wildcards.dataset:q} --log {log:q}"


rule encode:
    """One part of a split, as tokens."""
    input:
        unpack(encode_inputs),
        manifest=rules.manifest.output,
        rerun=pipeline.rerun_marker("encode"),
    output:
        layout.encoded_part("{dataset}", "{encoding}", "{split}", "{part}"),
    log:
        layout.log("encode", "{dataset}", "{encoding}", "{split}", "{part}"),
    benchmark:
        layout.benchmark("encode", "{dataset}", "{encoding}", "{split}", "{part}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources(),
    params:
        job=pipeline.param("encode"),
    shell:
        "shardline_stage encode dataset={wildcards.dataset:q} encoding={wildcards.encoding:q} split={wildcards.split:q} part={wildcards.part:q}"
        " --log {log:q}"
