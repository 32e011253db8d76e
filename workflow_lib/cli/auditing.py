"""`shardline audit` and `shardline diff`."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from rich.text import Text
from rich.tree import Tree

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.diff import ScoreDifference, diff_provenance, diff_scores, format_diff_value
from workflow_lib.audit.lineage import LineageNode, build_lineage_tree
from workflow_lib.audit.reproduce import build_reproduction_config
from workflow_lib.audit.samples import RecordUsage, describe_step, trace_record
from workflow_lib.audit.verify import IntegrityCheck, verify_checkpoint, verify_sources
from workflow_lib.cli.common import ConfigFilesOption, JsonOption, print_json, print_table, stdout
from workflow_lib.config.loading import load_partial_config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.core.plugins import import_plugins

CheckpointArgument = Annotated[str, typer.Argument(help="A run, an identity, or the folder of a model or checkpoint.")]

log = logging.getLogger(__name__)


def audit(
    checkpoint: CheckpointArgument,
    verifies: Annotated[
        bool,
        typer.Option("--verify_checkpoint", help="Hash everything again. Exits 1 if a file has changed or is missing."),
    ] = False,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="With --verify: pass what is out of reach, such as purged data.")
    ] = False,
    step: Annotated[int | None, typer.Option(min=1, help="List this step's samples, by file and line.")] = None,
    sample: Annotated[str | None, typer.Option(metavar="FILE:LINE", help="Say when a record was trained on.")] = None,
    config: Annotated[bool, typer.Option("--config", help="Print the config that rebuilds it.")] = False,
    card: Annotated[Path | None, typer.Option(help="Write a Hugging Face model card to this file.")] = None,
    crate: Annotated[Path | None, typer.Option(help="Write an RO-Crate to this new folder or .zip file.")] = None,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a checkpoint was made from."""
    if sum(map(bool, [verifies, step, sample, config, card or crate])) > 1:
        raise typer.BadParameter("Give one of --verify, --step, --sample, --config, or the exports.")
    if allow_missing and not verifies:
        raise typer.BadParameter("--allow-missing goes with --verify.")
    subject = _find_checkpoint(checkpoint, configfile)
    if verifies:
        _verify(subject, allow_missing, as_json)
    elif step:
        (print_json if as_json else _print_step)(describe_step(subject, step))
    elif sample:
        _trace_sample(subject, sample, as_json)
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
    ours, theirs = _find_checkpoint(a, configfile), _find_checkpoint(b, configfile)
    found, scores = diff_provenance(ours.provenance, theirs.provenance), list(diff_scores(ours, theirs))
    if as_json:
        listed = {part: {key: {"a": x, "b": y} for key, x, y in rows} for part, rows in found.items()}
        metrics = [score.model_dump() for score in scores]
        print_json({"a": ours.provenance.identity, "b": theirs.provenance.identity, **listed, "metrics": metrics})
        return
    for letter, subject in (("A", ours), ("B", theirs)):
        stdout.print(
            f"{letter} is {subject.provenance.run} ({subject.provenance.identity}) at step {subject.provenance.step:,}."
        )
    for part, rows in found.items():
        if rows:
            stdout.print()
            print_table(
                [part, "A", "B"],
                ([key, format_diff_value(x), format_diff_value(y)] for key, x, y in rows),
                align_right=False,
            )
    if same := [part for part, rows in found.items() if not rows]:
        stdout.print(f"\nThe same: {join_with_and(same)}.")
    stdout.print()
    if scores:
        print_table(["metrics", "A", "B", "A - B", "95% interval", "p"], map(_score_row, scores))
    for score in scores:
        if score.note:
            stdout.print(f"No test on {score.split}: {score.note}.")
    for letter, card in (("A", ours.load_scorecard()), ("B", theirs.load_scorecard())):
        for warning in card.warnings if card else ():
            stdout.print(f"{letter}, on {warning}", style="yellow")
    if not scores:
        stdout.print("No scores: only a final model has them, in its store.")


def _find_checkpoint(name: str, configfiles: list[Path] | None) -> AuditedCheckpoint:
    outline = load_partial_config(configfiles or [])
    with suppress(ShardlineError):  # `--verify` names the files that needed one
        import_plugins(outline.plugins)
    return AuditedCheckpoint.find(name, outline.layout)


def _to_rich_tree(node: LineageNode) -> Tree:
    tree = Tree(Text.assemble((node.title, "bold"), f"  {node.details}".rstrip()))
    tree.children = list(map(_to_rich_tree, node.children))
    return tree


def _verify(subject: AuditedCheckpoint, allow_missing: bool, as_json: bool) -> None:
    checks = verify_checkpoint(subject)
    changed, unreachable = ([one for one in checks if one.state == state] for state in ("changed", "out of reach"))
    intact = len(checks) - len(changed) - len(unreachable)
    if as_json:

        def listed(some: list[IntegrityCheck]) -> list[dict[str, str]]:
            return [{"kind": kind, "name": name, "why": why} for _, kind, name, why in some]

        print_json({"intact": intact, "changed": listed(changed), "out_of_reach": listed(unreachable)})
    else:
        if subject.project_dir != Path.cwd():
            stdout.print(f"Its project is {subject.project_dir}.")
        for title, some, style in (("Changed:", changed, "bold red"), ("Out of reach:", unreachable, "yellow")):
            if some:
                stdout.print(title, style=style)
            for _, kind, name, why in some:
                stdout.print(f"  {kind:<12}  {name}{f' ({why})' * bool(why)}")
        counts = f"{intact:,} intact, {len(changed):,} changed, {len(unreachable):,} out of reach"
        stdout.print(
            f"{subject.provenance.run} ({subject.provenance.identity}) at step {subject.provenance.step:,}: {counts}."
        )
        if unreachable and not changed and not allow_missing:
            stdout.print("Restore what is out of reach, or give --allow-missing to accept that it is not checked.")
    if changed or (unreachable and not allow_missing):
        raise typer.Exit(1)


def _print_step(step: dict[str, Any]) -> None:
    samples = format_count(len(step["samples"]), "sample")
    stdout.print(f"Step {step['step']:,} of {step['identity']}: loss {step['loss']:.4f}, {samples}.", style="bold")
    for sample in step["samples"]:
        stdout.print(f"  {sample['key']}  {', '.join(sample['sources'])}")
    stdout.print(f"They match the batch_digest that the ranks recorded, {step['batch_digest']}.")
    if not step["in_checkpoint"]:
        stdout.print("This step came after the checkpoint.")


def _trace_sample(subject: AuditedCheckpoint, place: str, as_json: bool) -> None:
    if not (match := re.fullmatch(r"(.+):([1-9]\d*)(?: \(.*\))?", place)):
        raise typer.BadParameter("Give --sample a file and a line from 1, such as data/train.tsv:120.")
    visits = trace_record(subject, file := match[1], line := int(match[2]))
    if as_json:
        steps = sorted({step for each in visits if not each.is_base for step in each.steps})
        trained = True if any(each.steps for each in visits) else None if any(e.nearest for e in visits) else False
        print_json({"sample": place, "trained": trained, "steps": steps, "lineage": [v.model_dump() for v in visits]})
        return
    if not visits:
        stdout.print(f"{subject.provenance.run} never trained on {place}: {file} is not among its training data.")
    for each in visits:
        stdout.print(_format_sample_usage(each, line))
    for name in dict.fromkeys(each.file for each in visits if not each.is_as_trained):
        stdout.print(
            f"{name} has changed or gone since. Lines are those of the file as it was trained on.", style="yellow"
        )


def _format_sample_usage(visits: RecordUsage, asked: int) -> str:
    who = f"{'Its base model ' * visits.is_base}{visits.run} ({visits.identity})"
    if visits.nearest:
        return (
            f"{who} has no record that starts at line {asked}. If that was inside one, ask for line {visits.nearest}."
        )
    if not visits.line:
        return f"{who} never trained on {visits.file}:{asked}: no record is there."
    record = f"the record at {visits.file}:{visits.line}"
    if not visits.steps:
        return f"{who} never trained on {record}."
    return f"{who} trained on {record} at step{'s' * (len(visits.steps) > 1)} {join_with_and(list(map(str, visits.steps)))}."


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
    row = [f"{score.split} {score.metric}", *("" if value is None else f"{value:.4f}" for value in (score.a, score.b))]
    if test := score.test:
        interval = " to ".join(f"{bound:+.4f}" for bound in test.interval or ())
        row += [f"{test.difference:+.4f}", interval, f"{test.p_value:.4f}"]
    return row
