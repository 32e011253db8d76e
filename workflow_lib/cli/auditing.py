"""Implements `shardline audit` and `shardline diff`, which show where a checkpoint came from.

An identity is the digest that names one training. A checkpoint's lineage is the chain of trainings that led to it.
"""

import logging
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import yaml
from rich.text import Text
from rich.tree import Tree
from typer import BadParameter, Exit, Option

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.diff import ScoreDifference, diff_provenance, diff_scores, format_diff_value
from workflow_lib.audit.lineage import LineageNode, build_lineage_tree
from workflow_lib.audit.reproduce import build_reproduction_config
from workflow_lib.audit.samples import RecordUsage, describe_step, trace_record
from workflow_lib.audit.verify import verify_checkpoint, verify_sources
from workflow_lib.cli.common import CheckpointArgument, ConfigFilesOption, JsonOption, print_json, print_table, stdout
from workflow_lib.config.loading import load_partial_config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.core.formatting import format_count, format_score, join_with_and
from workflow_lib.core.plugins import import_plugins

log = logging.getLogger(__name__)


def audit(
    checkpoint: CheckpointArgument,
    verify: Annotated[bool, Option("--verify", help="Hash all files again. Exit 1 if any changed or is gone.")] = False,
    allow_missing: Annotated[bool, Option("--allow-missing", help="With --verify: accept purged files.")] = False,
    step: Annotated[int | None, Option(min=1, help="List this step's samples, by file and line.")] = None,
    sample: Annotated[str | None, Option(metavar="FILE:LINE", help="Say when a record was trained on.")] = None,
    text: Annotated[str | None, Option(help="Find the records that hold this text, and their steps.")] = None,
    config: Annotated[bool, Option("--config", help="Print the config that rebuilds the checkpoint.")] = False,
    card: Annotated[Path | None, Option(help="Write a Hugging Face model card to this file.")] = None,
    crate: Annotated[Path | None, Option(help="Write an RO-Crate to this new folder or .zip file.")] = None,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the data, settings and code that a checkpoint was made from."""
    if sum(map(bool, [verify, step, sample, text is not None, config, card or crate])) > 1:
        raise BadParameter("Give one of --verify, --step, --sample, --text, --config, or the exports.")
    if allow_missing and not verify:
        raise BadParameter("--allow-missing goes with --verify.")
    subject = _find_checkpoint(checkpoint, configfile)
    if verify:
        _verify(subject, allow_missing, as_json)
    elif step:
        (print_json if as_json else _print_step)(describe_step(subject, step))
    elif sample:
        _trace_sample(subject, sample, as_json)
    elif text is not None:
        _trace_text(subject, text, as_json)
    elif config:
        _print_config(subject, as_json)
    elif card or crate:
        _export(subject, card, crate, as_json)
    elif as_json:
        print_json(subject.provenance.model_dump(mode="json"))
    else:
        stdout.print(_to_rich_tree(build_lineage_tree(subject.provenance)), soft_wrap=False)


def diff(
    a: CheckpointArgument, b: CheckpointArgument, configfile: ConfigFilesOption = None, as_json: JsonOption = False
) -> None:
    """Show what differs between two checkpoints, and test their scores against each other."""
    left, right = _find_checkpoint(a, configfile), _find_checkpoint(b, configfile)
    changes, scores = diff_provenance(left.provenance, right.provenance), list(diff_scores(left, right))
    if as_json:
        parts = {part: {key: {"a": x, "b": y} for key, x, y in rows} for part, rows in changes.items()}
        metrics = [score.model_dump() for score in scores]
        print_json({"a": left.provenance.identity, "b": right.provenance.identity, **parts, "metrics": metrics})
        return
    stdout.print(f"A is {left}.\nB is {right}.")
    for part, rows in changes.items():
        if rows:
            stdout.print()
            cells = ([key, format_diff_value(x), format_diff_value(y)] for key, x, y in rows)
            print_table([part, "A", "B"], cells, align_right=False)
    if same := [part for part, rows in changes.items() if not rows]:
        stdout.print(f"\nThe same: {join_with_and(same)}.")
    stdout.print()
    if scores:
        print_table(["metrics", "A", "B", "A - B", "95% interval", "p"], map(_score_row, scores))
    for score in scores:
        if score.note:
            stdout.print(f"No test on {score.split}: {score.note}.")
    for letter, card in (("A", left.load_scorecard()), ("B", right.load_scorecard())):
        for warning in card.warnings if card else ():
            stdout.print(f"{letter}, on {warning}", style="yellow")
    if not scores:
        stdout.print("No scores: only a final model has them, in its store.")


def _find_checkpoint(name: str, configfiles: list[Path] | None) -> AuditedCheckpoint:
    config = load_partial_config(configfiles or [])
    with suppress(ShardlineError):  # `--verify` names the files that need a missing plugin
        import_plugins(config.plugins)
    return AuditedCheckpoint.find(name, config.layout)


def _to_rich_tree(node: LineageNode) -> Tree:
    tree = Tree(Text.assemble((node.title, "bold"), f"  {node.details}".rstrip()))
    tree.children = list(map(_to_rich_tree, node.children))
    return tree


def _verify(subject: AuditedCheckpoint, allow_missing: bool, as_json: bool) -> None:
    checks = verify_checkpoint(subject)
    changed, unreachable = (
        [{"kind": kind, "name": name, "why": why} for state, kind, name, why in checks if state == wanted]
        for wanted in ("changed", "out of reach")
    )
    intact = len(checks) - len(changed) - len(unreachable)
    if as_json:
        print_json({"intact": intact, "changed": changed, "out_of_reach": unreachable})
    else:
        if subject.project_dir != Path.cwd():
            stdout.print(f"Its project is {subject.project_dir}.")
        for title, files, style in (("Changed:", changed, "bold red"), ("Out of reach:", unreachable, "yellow")):
            if files:
                stdout.print(title, style=style)
            for file in files:
                stdout.print(f"  {file['kind']:<12}  {file['name']}" + (f" ({file['why']})" if file["why"] else ""))
        counts = f"{intact:,} intact, {len(changed):,} changed, {len(unreachable):,} out of reach"
        stdout.print(f"{subject}: {counts}.")
        if unreachable and not changed and not allow_missing:
            stdout.print("Restore what is out of reach, or give --allow-missing to accept that it is not checked.")
    if changed or (unreachable and not allow_missing):
        raise Exit(1)


def _print_step(step: dict[str, Any]) -> None:
    samples = format_count(len(step["samples"]), "sample")
    stdout.print(f"Step {step['step']:,} of {step['identity']}: loss {step['loss']:.4f}, {samples}.", style="bold")
    for sample in step["samples"]:
        stdout.print(f"  {sample['key']}  {', '.join(sample['sources'])}")
    stdout.print(f"They match the batch_digest that the ranks recorded, {step['batch_digest']}.")
    if not step["in_checkpoint"]:
        stdout.print("This step came after the checkpoint.")


def _trace_sample(subject: AuditedCheckpoint, sample: str, as_json: bool) -> None:
    if not (match := re.fullmatch(r"(.+):([1-9]\d*)(?: \(.*\))?", sample)):
        raise BadParameter("Give --sample a file and a line from 1, such as data/train.tsv:120.")
    file, line = match[1], int(match[2])
    usages = trace_record(subject, file, line)
    if as_json:
        steps = sorted({step for usage in usages if not usage.is_base for step in usage.steps})
        # None means unknown: the line may be inside a record of a file that has changed since.
        trained = True if any(u.steps for u in usages) else None if any(u.nearest for u in usages) else False
        print_json({"sample": sample, "trained": trained, "steps": steps, "lineage": [u.model_dump() for u in usages]})
        return
    if not usages:
        stdout.print(f"{subject.provenance.run} never trained on {sample}: {file} is not among its training data.")
    for usage in usages:
        stdout.print(_format_sample_usage(usage, line))
    for name in dict.fromkeys(usage.file for usage in usages if not usage.is_as_trained):
        stdout.print(f"{name} has changed or gone since. Line numbers refer to the file as trained on.", style="yellow")


def _format_sample_usage(usage: RecordUsage, line: int) -> str:
    who = f"{'Its base model ' if usage.is_base else ''}{usage.run} ({usage.identity})"
    if usage.nearest:
        return f"{who} has no record that starts at line {line}. If that was inside one, ask for line {usage.nearest}."
    if not usage.line:
        return f"{who} never trained on {usage.file}:{line}: no record is there."
    if not usage.steps:
        return f"{who} never trained on the record at {usage.file}:{usage.line}."
    return f"{who} trained on the record at {usage.file}:{usage.line} at {_format_steps(usage.steps)}."


def _trace_text(subject: AuditedCheckpoint, text: str, as_json: bool) -> None:
    from workflow_lib.audit.text_history import trace_text

    history = trace_text(subject, text)
    if as_json:
        print_json({"text": text, **history.model_dump(mode="json")})
        return
    for (run, identity), matches in groupby(history.matches, lambda match: (match.run, match.identity)):
        stdout.print(f"In the data of {run} ({identity}):", style="bold")
        for match in matches:
            steps = _format_steps(match.steps) if match.steps else "not trained on"
            stdout.print(
                f"  {match.source}  {steps}{'' if match.is_exact else '  (uncertain: only the tokens are left)'}"
            )
    if not history.seen:
        stdout.print(f"{subject} has not been trained on the text. What its base model saw is not known.")
    elif history.last_unseen_checkpoint:
        stdout.print(f"The last checkpoint that had not seen the text is {history.last_unseen_checkpoint}.")
    else:
        stdout.print("Every checkpoint that is still stored has seen the text.")


def _format_steps(steps: list[int]) -> str:
    return f"{'steps' if len(steps) > 1 else 'step'} {join_with_and(list(map(str, steps)))}"


def _print_config(subject: AuditedCheckpoint, as_json: bool) -> None:
    text = build_reproduction_config(subject)
    if as_json:
        print_json(yaml.safe_load(text))
    else:
        print(text, end="")
    for state, kind, name, _ in verify_sources(subject):
        if state != "intact":
            log.warning("The %s %s is %s. Restore it, or the weights will differ.", kind, name, state)


def _export(subject: AuditedCheckpoint, card: Path | None, crate: Path | None, as_json: bool) -> None:
    from workflow_lib.audit.model_card import render_model_card
    from workflow_lib.audit.ro_crate import write_ro_crate

    targets = {kind: path for kind, path in (("card", card), ("crate", crate)) if path}
    if taken := [path for path in targets.values() if path.exists()]:
        raise ShardlineError(f"{taken[0]} exists. Remove it, or give another name.")
    if card:
        atomic_write_text(card, render_model_card(subject))
    if crate:
        write_ro_crate(subject, crate)
    if as_json:
        print_json({kind: str(path) for kind, path in targets.items()})
    else:
        stdout.print(f"Wrote {join_with_and(list(map(str, targets.values())))}.")


def _score_row(score: ScoreDifference) -> list[str]:
    values = ("" if value is None else format_score(score.metric, value) for value in (score.a, score.b))
    row = [f"{score.split} {score.metric}", *values]
    if test := score.test:
        interval = " to ".join(format_score(score.metric, bound, "+") for bound in test.interval or ())
        row += [format_score(score.metric, test.difference, "+"), interval, f"{test.p_value:.4f}"]
    return row
