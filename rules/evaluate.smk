# These rules turn a trained model into predictions, scores and reports.


rule predict:
    """Writes the final model's predictions for one held-out split."""
    input:
        model=rules.train.output.model,
        manifest=rules.manifest.output,
        tokens=held_out_tokens,
        rerun=pipeline.rerun_marker("predict"),
    output:
        run_files.predictions("{dataset}", "{split}"),
    log:
        layout.log("predict", "{run}", "{dataset}", "{split}"),
    benchmark:
        layout.benchmark("predict", "{run}", "{dataset}", "{split}")
    conda:
        pipeline.conda_environment
    threads: pipeline.max_threads
    resources:
        **pipeline.resources("predict"),
    params:
        job=pipeline.param("predict"),
    shell:
        "shardline_stage predict run={wildcards.run:q} dataset={wildcards.dataset:q} split={wildcards.split:q}"
        " --log {log:q} --cpus {threads}"


rule score:
    """Computes a run's metrics against the gold records, and analyses the mistakes."""
    input:
        unpack(score_inputs),
        steps=rules.train.output.steps,
        rerun=pipeline.rerun_marker("score"),
    output:
        metrics=run_files.metrics,
        analysis=run_files.analysis,
    log:
        layout.log("score", "{run}"),
    benchmark:
        layout.benchmark("score", "{run}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("score"),
    shell:
        "shardline_stage score run={wildcards.run:q} --log {log:q}"


rule score_baseline:
    """Scores another system's predicted entities against the gold records."""
    input:
        validations=baseline_validations,
        rerun=pipeline.rerun_marker("score_baseline"),
    output:
        metrics=layout.baseline_metrics("{baseline}"),
        scorecard=layout.baseline_scorecard("{baseline}"),
    log:
        layout.log("score_baseline", "{baseline}"),
    benchmark:
        layout.benchmark("score_baseline", "{baseline}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("score_baseline"),
    shell:
        "shardline_stage score_baseline baseline={wildcards.baseline:q} --log {log:q}"


rule report:
    """Renders one run's HTML report."""
    input:
        metrics=rules.score.output.metrics,
        analysis=rules.score.output.analysis,
        lengths=rules.analyze.output.lengths,
        steps=rules.train.output.steps,
        model=rules.train.output.model,
        validations=run_validations,
        rerun=pipeline.rerun_marker("report"),
    output:
        report(run_files.report, category="Runs", labels={"run": "{run}"}),
    log:
        layout.log("report", "{run}"),
    benchmark:
        layout.benchmark("report", "{run}")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("report"),
    shell:
        "shardline_stage report run={wildcards.run:q} --log {log:q}"


rule compare:
    """Renders the HTML page and the CSV and LaTeX tables that compare all runs."""
    input:
        reports=run_reports,
        baselines=baseline_scores,
        rerun=pipeline.rerun_marker("compare"),
    output:
        report(layout.report, category="All runs", labels={"as": "page"}),
        report(layout.comparison_table("csv"), category="All runs", labels={"as": "CSV"}),
        report(layout.breakdown_table, category="All runs", labels={"as": "CSV by type"}),
        report(layout.comparison_table("tex"), category="All runs", labels={"as": "LaTeX"}),
    log:
        layout.log("compare"),
    benchmark:
        layout.benchmark("compare")
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        job=pipeline.param("compare"),
    shell:
        "shardline_stage compare --log {log:q}"
