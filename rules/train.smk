# These rules train a model from the token cache. Checkpoints are never outputs, since Snakemake would delete them.


rule analyze:
    """Computes statistics of a run's sample lengths, and forecasts what the run will need."""
    input:
        unpack(analyze_inputs),
        rerun=pipeline.rerun_marker("analyze"),
    output:
        lengths=run_files.lengths,
        plot=run_files.lengths_plot,
    log:
        layout.log("analyze", "{run}"),
    benchmark:
        layout.benchmark("analyze", "{run}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources("analyze"),
    params:
        job=pipeline.param("analyze"),
    shell:
        "shardline_stage analyze run={wildcards.run:q} --log {log:q}"


rule plan:
    """Assigns the samples to every step of the run, and computes the training's identity."""
    input:
        unpack(plan_inputs),
        rerun=pipeline.rerun_marker("plan"),
    output:
        run_files.plan,
    log:
        layout.log("plan", "{run}"),
    benchmark:
        layout.benchmark("plan", "{run}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources("plan"),
    params:
        job=pipeline.param("plan"),
    shell:
        "shardline_stage plan run={wildcards.run:q} --log {log:q}"


rule stage:
    """Lists the blocks of the token cache that each lane needs on a node's disk."""
    input:
        plan=rules.plan.output,
        # The analysis warns before a GPU is requested. Without `str`, `ancient` would flag this path in every rule.
        lengths=ancient(str(rules.analyze.output.lengths)),
        rerun=pipeline.rerun_marker("stage"),
    output:
        run_files.staging_manifest,
    log:
        layout.log("stage", "{run}"),
    benchmark:
        layout.benchmark("stage", "{run}")
    conda:
        pipeline.conda_environment
    resources:
        **pipeline.resources("stage"),
    params:
        job=pipeline.param("stage"),
    shell:
        "shardline_stage stage run={wildcards.run:q} --log {log:q}"


rule check_model:
    """Checks that the run's module patterns and parallel sizes fit the model, and rehearses its heaviest step."""
    input:
        plan=rules.plan.output,
        staging=rules.stage.output,
        rerun=pipeline.rerun_marker("check_model"),
    output:
        run_files.model_check_marker,
    log:
        layout.log("check_model", "{run}"),
    benchmark:
        layout.benchmark("check_model", "{run}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("check_model"),
        cluster_flag=pipeline.cluster_flag,
    shell:
        "shardline_stage check_model run={wildcards.run:q} --log {log:q} {params.cluster_flag}"


rule train:
    """Stages the data on each node and trains, resuming from the newest complete checkpoint."""
    input:
        plan=rules.plan.output,
        staging=rules.stage.output,
        tokenizer=run_tokenizer,
        model_check=ancient(rules.check_model.output),
        shared_training=shared_training,
        rerun=pipeline.rerun_marker("train"),
    output:
        model=directory(run_files.model),
        steps=run_files.step_log,
    log:
        layout.log("train", "{run}"),
    benchmark:
        layout.benchmark("train", "{run}")
    conda:
        pipeline.conda_environment
    threads: pipeline.max_threads
    resources:
        **pipeline.resources("train"),
    params:
        job=pipeline.param("train"),
    shell:
        "shardline_launch train run={wildcards.run:q} --log {log:q} --cpus {threads}"


rule trial:
    """Rehearses the run's heaviest step, a save and a resume, for `shardline trial`."""
    input:
        plan=rules.plan.output,
        staging=rules.stage.output,
        tokenizer=run_tokenizer,
        model_check=ancient(rules.check_model.output),
        rerun=pipeline.rerun_marker("trial"),
    output:
        run_files.trial_report,
    log:
        layout.log("trial", "{run}"),
    benchmark:
        layout.benchmark("trial", "{run}")
    conda:
        pipeline.conda_environment
    threads: pipeline.max_threads
    resources:
        **pipeline.resources("trial"),
    params:
        job=pipeline.param("trial"),
    shell:
        "shardline_launch trial run={wildcards.run:q} --log {log:q} --cpus {threads}"


rule profile:
    """Runs a trial with one step under torch's profiler, for `shardline trial --profile`."""
    input:
        plan=rules.plan.output,
        staging=rules.stage.output,
        tokenizer=run_tokenizer,
        model_check=ancient(rules.check_model.output),
        rerun=pipeline.rerun_marker("profile"),
    output:
        report=run_files.profile_report,
        trace=run_files.trace,
    log:
        layout.log("profile", "{run}"),
    benchmark:
        layout.benchmark("profile", "{run}")
    conda:
        pipeline.conda_environment
    threads: pipeline.max_threads
    resources:
        **pipeline.resources("profile"),
    params:
        job=pipeline.param("profile"),
    shell:
        "shardline_launch profile run={wildcards.run:q} --log {log:q} --cpus {threads}"
