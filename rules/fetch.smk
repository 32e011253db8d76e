# Only these rules use the network. They run locally, since compute nodes often have no network.


rule fetch:
    """Downloads a raw file or hub dataset, and names it by its sha256."""
    output:
        layout.download_path("{sha256}"),
    log:
        layout.log("fetch", "{sha256}"),
    benchmark:
        layout.benchmark("fetch", "{sha256}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("fetch"),
    shell:
        "shardline_stage fetch sha256={wildcards.sha256:q} --log {log:q}"


rule fetch_weights:
    """Fetches a model's config and weights. If the model is another run's, this waits for that run's training."""
    input:
        model=base_run_model,
        rerun=pipeline.rerun_marker("fetch_weights"),
    output:
        layout.weights_metadata("{source}"),
    log:
        layout.log("fetch_weights", "{source}"),
    benchmark:
        layout.benchmark("fetch_weights", "{source}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("fetch_weights"),
    shell:
        "shardline_stage fetch_weights source={wildcards.source:q} --log {log:q}"


rule fetch_tokenizer:
    """Fetches a model's tokenizer."""
    input:
        rerun=pipeline.rerun_marker("fetch_tokenizer"),
    output:
        layout.tokenizer_metadata("{source}"),
    log:
        layout.log("fetch_tokenizer", "{source}"),
    benchmark:
        layout.benchmark("fetch_tokenizer", "{source}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("fetch_tokenizer"),
    shell:
        "shardline_stage fetch_tokenizer source={wildcards.source:q} --log {log:q}"
