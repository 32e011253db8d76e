"""The work that the Snakemake rules do: one function for each rule, called as `stage(job, context)`.

Start with `jobs`, which says what each stage may read and write, and with __main__.py, which every rule runs.
The stages run in this order: fetch, convert, validate, encode, analyze, plan, stage, check_model, train, predict,
score, report. The modules disk_forecast, resume, leaks and run_inputs serve those stages.
"""
