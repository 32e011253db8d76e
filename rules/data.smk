# These rules turn raw files into validated shards, and the shards into a token cache.


rule convert:
    """Converts one part of a split's raw records into WebDataset tars."""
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
        **pipeline.resources("convert"),
    params:
        job=pipeline.param("convert"),
    shell:
        "shardline_stage convert dataset={wildcards.dataset:q} split={wildcards.split:q} part={wildcards.part:q}"
        " --log {log:q}"


rule manifest:
    """Joins the pieces of all of a split's parts into one folder of shards with a manifest."""
    input:
        parts=converted_parts,
        rerun=pipeline.rerun_marker("manifest"),
    output:
        layout.manifest("{dataset}", "{split}"),
    log:
        layout.log("manifest", "{dataset}", "{split}"),
    benchmark:
        layout.benchmark("manifest", "{dataset}", "{split}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources("manifest"),
    params:
        job=pipeline.param("manifest"),
    shell:
        "shardline_stage manifest dataset={wildcards.dataset:q} split={wildcards.split:q} --log {log:q}"


rule validate_part:
    """Reads one part's shards back, checks their records, and hashes each record to find duplicates and leaks."""
    input:
        manifest=rules.convert.output,
        rerun=pipeline.rerun_marker("validate_part"),
    output:
        layout.validated_part("{dataset}", "{split}", "{part}"),
    log:
        layout.log("validate_part", "{dataset}", "{split}", "{part}"),
    benchmark:
        layout.benchmark("validate_part", "{dataset}", "{split}", "{part}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources("validate_part"),
    params:
        job=pipeline.param("validate_part"),
    shell:
        "shardline_stage validate_part dataset={wildcards.dataset:q} split={wildcards.split:q} part={wildcards.part:q}"
        " --log {log:q}"


rule validate:
    """Passes or fails a dataset. The output is a marker, so that Snakemake keeps validation.json after a failure."""
    input:
        unpack(validate_inputs),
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
        **pipeline.resources("validate"),
    params:
        job=pipeline.param("validate"),
    shell:
        "shardline_stage validate dataset={wildcards.dataset:q} --log {log:q}"


rule encode:
    """Tokenizes one part of a split into the token cache."""
    input:
        unpack(encode_inputs),
        manifest=rules.convert.output,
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
        **pipeline.resources("encode"),
    params:
        job=pipeline.param("encode"),
    shell:
        "shardline_stage encode dataset={wildcards.dataset:q} encoding={wildcards.encoding:q} split={wildcards.split:q} part={wildcards.part:q}"
        " --log {log:q}"


rule merge_tokens:
    """Joins the token caches of a split that has several parts."""
    input:
        parts=encoded_parts,
        validation=ancient(str(rules.validate.output[0])),
        rerun=pipeline.rerun_marker("merge_tokens"),
    output:
        layout.merged_tokens("{dataset}", "{encoding}", "{split}"),
    log:
        layout.log("merge_tokens", "{dataset}", "{encoding}", "{split}"),
    benchmark:
        layout.benchmark("merge_tokens", "{dataset}", "{encoding}", "{split}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources("merge_tokens"),
    params:
        job=pipeline.param("merge_tokens"),
    shell:
        "shardline_stage merge_tokens dataset={wildcards.dataset:q} encoding={wildcards.encoding:q}"
        " split={wildcards.split:q} --log {log:q}"
