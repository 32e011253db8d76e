"""From a launch script: its training command's flags, and the allocation and environment around it."""

import math
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from workflow_lib.core.errors import ShardlineError
from workflow_lib.migrate.converters import to_int, to_str, to_str_list
from workflow_lib.migrate.shell.expansion import has_unresolved_expansion
from workflow_lib.migrate.shell.script import ParsedScript, ShellCommand, parse_script
from workflow_lib.migrate.translation import UNKNOWN_RANKS_WARNING, ConfigTranslation

_LAUNCHERS = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|llamafactory-cli|lmf|msrun")
_IGNORED_COMMANDS = {
    "echo",
    "printf",
    "mkdir",
    "rm",
    "set",
    "cd",
    "cat",
    "tee",
    "date",
    "exit",
    "sleep",
    "wait",
    "ls",
    "true",
    "pwd",
    "chmod",
    "nvidia-smi",
}
_SLURM_SHORT_FLAGS = {
    "N": "nodes",
    "n": "ntasks",
    "c": "cpus_per_task",
    "p": "partition",
    "A": "account",
    "t": "time",
    "q": "qos",
    "C": "constraint",
    "G": "gpus",
    "J": "job_name",
    "o": "output",
    "e": "error",
}
_UNNEEDED_VARIABLES = "MASTER_* *RANK WORLD_SIZE NNODES NPROC* TORCH_EXTENSIONS_DIR FORCE_TORCHRUN USE_V1 NON_MEGATRON"


def read_launch_script(t: ConfigTranslation, script_text: str) -> tuple[ParsedScript, str]:
    """Adds all its settings. Returns the script, and the program that it trains with."""
    path = t.request.source
    for number, line in enumerate(script_text.splitlines(), start=1):
        if line.startswith("#SBATCH"):
            try:
                _add_flags(t, "sbatch.", shlex.split(line[7:], comments=True), f"{path}:{number}", "#SBATCH ")
            except ValueError as error:
                raise ShardlineError(f"{path}:{number}: {error}. Correct the line.") from None
    nodes, gpus = t.settings.get("sbatch.nodes"), _get_slurm_gpus_per_node(t, "sbatch.")
    known = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes.value) if nodes else "1")
    script = parse_script(script_text, path, known | ({"SLURM_GPUS_ON_NODE": str(gpus)} if gpus else {}))
    launches = [
        each
        for each in script.commands
        if each.words[0] not in _IGNORED_COMMANDS and _find_launcher_index(each) is not None
    ]
    if not launches:
        raise ShardlineError(f"{path} has no python, torchrun or deepspeed command. Give the script that has it.")
    chosen = max(reversed(launches), key=_score_training_command)
    moves = [each.words[1] for each in script.commands[: script.commands.index(chosen)] if each.words[:-1] == ["cd"]]
    t.request = replace(
        t.request, script_cwd=os.path.join("", *(each for each in moves if not has_unresolved_expansion(each)))
    )
    program = _add_launch_command(t, chosen, script_text)
    _add_other_statements(t, script, chosen, launches)
    return script, program


def _score_training_command(command: ShellCommand) -> tuple[bool, int]:
    named = [Path(word).name for word in takewhile(lambda word: not word.endswith(".py"), command.words)][:3]
    program = next((Path(word).name for word in command.words if word.endswith(".py")), " ".join(named))
    is_other = re.search("export|eval|predict|infer|convert|process|merge|chat|test", program)
    return not is_other or bool(re.search("train|tune", program)), sum(word.startswith("--") for word in command.words)


def _add_other_statements(
    t: ConfigTranslation, script: ParsedScript, chosen: ShellCommand, launches: list[ShellCommand]
) -> None:
    path = t.request.source
    for number, (line, words) in enumerate(script.commands):
        if script.commands[number] is not chosen and words[0] not in _IGNORED_COMMANDS:
            t.add_setting(key := f"command.{number}", " ".join(words[1:])[:80], f"{path}:{line}", words[0])
            is_launch = script.commands[number] in launches
            t.mark_unsupported(
                key, why="only one launch is migrated" if is_launch else "if jobs need it, put it in `cluster.setup`"
            )
    for number, (line, said, why) in enumerate(script.unresolved):
        t.add_setting(f"remark.{number}", "", f"{path}:{line}", said)
        t.mark_unsupported(f"remark.{number}", why=why)
    for name, (line, value) in script.exports.items():
        if not value.strip() or " ".join(value.split()) not in " ".join(chosen.words) or len(value.split()) == 1:
            t.add_setting(f"env.{name}", value, f"{path}:{line}", f"export {name}")


def translate_resources(t: ConfigTranslation, node_flags: str = "", gpu_flags: str = "") -> None:
    """The trainer's own flags win, then the launcher's, then SLURM's."""
    node_keys = (
        f"{node_flags} launcher.nnodes launcher.num_nodes launcher.num_machines env.NNODES srun.nodes sbatch.nodes"
    )
    gpu_keys = f"{gpu_flags} launcher.nproc_per_node launcher.num_gpus env.NPROC_PER_NODE"
    nodes = t.get_value(node_keys, to_int, 1)
    visible = t.get_value("env.CUDA_VISIBLE_DEVICES", lambda value: len(to_str_list(value)))
    visible = (
        t.get_value("launcher.include", lambda hosts: len(to_str_list(to_str(hosts).partition("@")[0]))) or visible
    )
    nodes = t.get_value("launcher.include", lambda hosts: to_str(hosts).count("@") + 1, nodes)
    processes = t.get_value("launcher.num_processes", to_int, 0) // max(nodes, 1)
    per_node = (
        t.get_value(gpu_keys, _to_device_count)
        or processes
        or visible
        or _get_slurm_gpus_per_node(t, "srun.")
        or _get_slurm_gpus_per_node(t, "sbatch.")
    )
    t.set_target("parallel.nodes", nodes, node_keys)
    asked = " ".join(f"{tool}.{flag}" for tool in ("srun", "sbatch") for flag in ("gres", "gpus", "gpus_per_node"))
    sources = f"{gpu_keys} launcher.num_processes launcher.include env.CUDA_VISIBLE_DEVICES {asked}"
    why = "the trainer's own count wins over the allocation's" if per_node else UNKNOWN_RANKS_WARNING
    t.set_target("parallel.ranks_per_node", per_node or 1, sources, why)
    t.assumptions += [] if per_node or t.request.ranks else [UNKNOWN_RANKS_WARNING]
    if t.request.ranks:
        t.infer_ranks()
    for tool in ("sbatch", "srun"):
        for flag in ("partition", "qos", "constraint"):
            t.map_setting(f"{tool}.{flag}", f"resources.{flag}", to_str)
        t.map_setting(f"{tool}.time", "resources.time", _slurm_time_to_minutes)
        t.map_setting(f"{tool}.mem", "resources.memory_gb", _slurm_memory_to_gb)
        if kind := re.fullmatch(r"gpu:([A-Za-z]\w*):\d+", t.get_value(f"{tool}.gres") or ""):
            t.set_target("resources.gpu_type", kind[1], f"{tool}.gres")
        if cpus := t.get_value(f"{tool}.cpus_per_task", to_int):
            tasks = t.get_value(f"{tool}.ntasks_per_node", to_int) or t.get_value(
                f"{tool}.ntasks", to_int, nodes
            ) // max(nodes, 1)
            sources = f"{tool}.cpus_per_task {tool}.ntasks_per_node {tool}.ntasks"
            t.set_target(
                "resources.cpus_per_rank",
                max(1, cpus * tasks // (per_node or 1)),
                sources,
                "a node's CPUs, over its ranks",
            )
        if account := t.get_value(f"{tool}.account"):
            t.config["cluster"] = {"account": account}
            t.mark_mapped(f"{tool}.account", "cluster.account")
        t.mark_not_needed(
            *(f"{tool}.{flag}" for flag in ("job_name", "output", "error", "jobid")),
            why="Snakemake names jobs and logs",
        )
        t.mark_not_needed(f"{tool}.ntasks*", why="Shardline starts the ranks")
    t.mark_not_needed(
        "launcher.master_* launcher.main_process_* launcher.node_rank launcher.rdzv_*",
        "launcher.standalone launcher.u launcher.m",
        why="Shardline starts the ranks",
    )
    t.mark_not_needed(*(f"env.{name}" for name in _UNNEEDED_VARIABLES.split()), why="Shardline starts the ranks")
    t.mark_unsupported(
        "container.*", why="put the command, such as `apptainer exec --nv image.sif`, in `cluster.container`"
    )


def read_referenced_file(t: ConfigTranslation, script: ParsedScript, path: str) -> tuple[str, str] | None:
    """Its place and text: from a here-document, or else from the disk."""
    for name, (line, content) in script.heredoc_files.items():
        if os.path.normpath(name) == os.path.normpath(path):
            return f"{t.request.source}:{line}", content
    found = t.request.resolve_path(path)
    return (found, Path(found).read_text(encoding="utf-8-sig", errors="replace")) if os.path.isfile(found) else None


def _find_launcher_index(command: ShellCommand) -> int | None:
    words = enumerate(command.words)
    return next((at for at, word in words if _LAUNCHERS.fullmatch(Path(word).name) or word.endswith(".py")), None)


def _add_launch_command(t: ConfigTranslation, command: ShellCommand, source: str) -> str:
    words, start, place = command.words, _find_launcher_index(command) or 0, f"{t.request.source}:{command.line}"
    wrapper = next(
        (at for at, word in enumerate(words[:start]) if word in ("singularity", "apptainer", "docker")), start
    )
    if words[0] == "srun":
        _add_flags(t, "srun.", words[1:wrapper], place, "srun ")
    if wrapper < start:
        t.add_setting("container.command", " ".join(words[wrapper + 1 : start]), place, words[wrapper])
    entry = next((at for at in range(start, len(words)) if words[at].endswith(".py")), None)
    if entry is None:  # a module, or LLaMA-Factory's command
        entry = next((at + 1 for at in range(start, len(words) - 1) if words[at] == "-m"), start)
    _add_flags(
        t,
        "launcher.",
        [word for word in words[start + 1 : entry] if word != "launch"],
        place,
        f"{Path(words[start]).name} ",
    )
    _add_flags(t, "", words[entry + 1 :], place, "", source)
    return words[entry]


def _add_flags(t: ConfigTranslation, prefix: str, words: list[str], place: str, shown: str, source: str = "") -> None:
    for flag, values in _parse_flags(words):
        key = flag.lstrip("-").replace("-", "_")
        key = _SLURM_SHORT_FLAGS.get(key, key) if prefix in ("sbatch.", "srun.") else key
        lines = [
            n for n, line in enumerate(source.splitlines(), 1) if re.search(rf"^[^#]*{re.escape(flag)}(?![\w-])", line)
        ]
        value: Any = True if not values else values[0] if len(values) == 1 else values
        at = f"{t.request.source}:{lines[-1]}" if flag and lines else place
        t.add_setting(prefix + (key or "arguments"), value, at, shown + (flag or "arguments"))


def _parse_flags(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Words before any flag come under the empty name."""
    flag, values = "", list[str]()
    for word in words:
        if re.match(r"--\w|-[A-Za-z]", word):
            yield from [(flag, values)] if flag or values else []
            flag, has_value, value = word.partition("=")
            values = [value] if has_value else []
        else:
            values.append(word)
    yield from [(flag, values)] if flag or values else []


def _get_slurm_gpus_per_node(t: ConfigTranslation, tool: str) -> int | None:
    for flag in ("gres", "gpus_per_node", "gpus"):
        if (given := t.settings.get(tool + flag)) and (count := re.search(r"(?:^|:)(\d{1,4})$", str(given.value))):
            nodes = t.get_value(f"{tool}nodes", to_int, 1) if flag == "gpus" else 1
            return max(1, int(int(count[1]) // max(nodes, 1)))
    return None


def _to_device_count(value: Any) -> int | None:
    """Lightning takes a number, or a list of ids. -1 is all."""
    return len(to_str_list(value)) if "," in str(value) else None if str(value) in ("-1", "gpu") else to_int(value)


def _slurm_time_to_minutes(value: Any) -> int:
    """SLURM's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = to_str(value).rpartition("-")
    parts = list(map(to_int, clock.split(":")))
    hours, minutes, seconds = [*([] if days or len(parts) == 3 else [0]), *parts, 0, 0][:3]
    return math.ceil(to_int(days or 0) * 1440 + hours * 60 + minutes + seconds / 60)


def _slurm_memory_to_gb(value: Any) -> float:
    if not (size := re.fullmatch(r"([1-9]\d{0,9})([MGT]?)B?", to_str(value).upper())):
        raise ValueError("only a size such as 64G can be kept")
    return int(size[1]) * {"": 1e-3, "M": 1e-3, "G": 1.024, "T": 1048.576}[size[2]]
