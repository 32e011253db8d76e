"""Extracts settings from a bash launch script: the training command's flags, the SLURM request and the environment.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

import math
import os
import re
import shlex
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from workflow_lib.core.errors import ShardlineError
from workflow_lib.migrate.converters import UnsupportedValueError, to_int, to_str, to_str_list
from workflow_lib.migrate.shell.expansion import has_unresolved_expansion
from workflow_lib.migrate.shell.script import ParsedScript, ShellCommand, parse_script
from workflow_lib.migrate.translation import UNKNOWN_RANKS_WARNING, ConfigTranslation, prefix_keys

_LAUNCHERS = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|llamafactory-cli|lmf|msrun")
_IGNORED_COMMANDS = re.compile("echo|printf|mkdir|rm|set|cd|cat|tee|date|exit|sleep|wait|ls|true|pwd|chmod|nvidia-smi")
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
_UNNEEDED_LAUNCHER_FLAGS = "master_* main_process_* node_rank rdzv_* standalone u m"
_UNNEEDED_VARIABLES = "MASTER_* *RANK WORLD_SIZE NNODES NPROC* TORCH_EXTENSIONS_DIR FORCE_TORCHRUN USE_V1 NON_MEGATRON"


def read_launch_script(t: ConfigTranslation, script_text: str) -> tuple[ParsedScript, str]:
    """Adds the script's settings to `t`. Returns the parsed script, and the training program's file or module name.

    Of several launch commands, the one that looks most like training is read. The trainer's flags get keys without a
    prefix, and its positional arguments the key `arguments`. Everything else goes under `sbatch.`, `srun.`,
    `launcher.`, `container.`, `env.`, `command.` or `unresolved.`.
    """
    path = t.request.source
    for number, line in enumerate(script_text.splitlines(), start=1):
        if line.startswith("#SBATCH"):
            try:
                _add_flags(t, "sbatch.", shlex.split(line[7:], comments=True), f"{path}:{number}", "#SBATCH ")
            except ValueError as error:
                raise ShardlineError(f"{path}:{number}: {error}. Correct the line.") from None
    nodes = t.settings.get("sbatch.nodes")
    variables = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes.value) if nodes else "1")
    if gpus := _get_slurm_gpus_per_node(t, "sbatch"):
        variables["SLURM_GPUS_ON_NODE"] = str(gpus)
    script = parse_script(script_text, path, variables)
    if not (launches := [command for command in script.commands if _find_launcher_index(command) is not None]):
        raise ShardlineError(f"{path} has no python, torchrun or deepspeed command. Give the script that trains.")
    launch = max(reversed(launches), key=_score_training_command)
    folders = [words[1] for _, words in script.commands[: script.commands.index(launch)] if words[:-1] == ["cd"]]
    cwd = os.path.join("", *(folder for folder in folders if not has_unresolved_expansion(folder)))
    t.request = replace(t.request, script_cwd=cwd)
    program = _add_launch_command(t, launch, script_text)
    _add_other_statements(t, script, launch)
    return script, program


def _score_training_command(command: ShellCommand) -> tuple[bool, int]:
    """Returns a sort key: whether the program's name could mean training, and then the number of long flags."""
    leading = [Path(word).name for word in takewhile(lambda word: not word.endswith(".py"), command.words)][:3]
    program = next((Path(word).name for word in command.words if word.endswith(".py")), " ".join(leading))
    is_other = re.search("export|eval|predict|infer|convert|process|merge|chat|test", program)
    return not is_other or bool(re.search("train|tune", program)), sum(word.startswith("--") for word in command.words)


def _add_other_statements(t: ConfigTranslation, script: ParsedScript, launch: ShellCommand) -> None:
    """Adds the script's other commands, unresolved statements and exports, so that the mapping table lists them."""
    path = t.request.source
    for number, command in enumerate(script.commands):
        program, *arguments = command.words
        if command is not launch and not _IGNORED_COMMANDS.fullmatch(program):
            t.add_setting(f"command.{number}", " ".join(arguments)[:80], f"{path}:{command.line}", program)
            is_launch = _find_launcher_index(command) is not None
            why = "only one launch is migrated" if is_launch else "if jobs need this command, put it in `cluster.setup`"
            t.mark_unsupported(f"command.{number}", why=why)
    for number, (line, text, why) in enumerate(script.unresolved):
        t.add_setting(f"unresolved.{number}", "", f"{path}:{line}", text)
        t.mark_unsupported(f"unresolved.{number}", why=why)
    for name, (line, value) in script.exports.items():
        # A variable that only holds a run of the launch command's words is already covered by the flags.
        if len(value.split()) <= 1 or " ".join(value.split()) not in " ".join(launch.words):
            t.add_setting(f"env.{name}", value, f"{path}:{line}", f"export {name}")


def translate_resources(t: ConfigTranslation, node_flags: str = "", gpu_flags: str = "") -> None:
    """Sets the run's nodes, ranks per node and SLURM resources from a launch script's settings.

    The trainer's flags (`node_flags`, `gpu_flags`) win over the launcher's, which win over SLURM's.
    """
    launcher_keys = prefix_keys("launcher", "nnodes num_nodes num_machines")
    node_keys = f"{node_flags} {launcher_keys} env.NNODES srun.nodes sbatch.nodes"
    gpu_keys = f"{gpu_flags} launcher.nproc_per_node launcher.num_gpus env.NPROC_PER_NODE"
    nodes = t.get_value(node_keys, to_int, 1)
    visible = t.get_value("env.CUDA_VISIBLE_DEVICES", lambda value: len(to_str_list(value)))
    # DeepSpeed's --include has the form host1:0,1@host2:0,1.
    included = t.get_value("launcher.include", lambda hosts: len(to_str_list(to_str(hosts).partition("@")[0])))
    nodes = t.get_value("launcher.include", lambda hosts: to_str(hosts).count("@") + 1, nodes)
    processes = t.get_value("launcher.num_processes", to_int, 0) // max(nodes, 1)
    per_node = t.get_value(gpu_keys, _to_device_count) or processes or included or visible
    per_node = per_node or _get_slurm_gpus_per_node(t, "srun") or _get_slurm_gpus_per_node(t, "sbatch")
    t.set_target("parallel.nodes", nodes, node_keys)
    slurm_keys = " ".join(prefix_keys(tool, "gres gpus gpus_per_node") for tool in ("srun", "sbatch"))
    keys = f"{gpu_keys} launcher.num_processes launcher.include env.CUDA_VISIBLE_DEVICES {slurm_keys}"
    why = "the trainer's count wins over the allocation's" if per_node else UNKNOWN_RANKS_WARNING
    t.set_target("parallel.ranks_per_node", per_node or 1, keys, why)
    if t.request.ranks:
        t.infer_ranks()
    elif not per_node:
        t.assumptions.append(UNKNOWN_RANKS_WARNING)
    for tool in ("sbatch", "srun"):
        for flag in ("partition", "qos", "constraint"):
            t.map_setting(f"{tool}.{flag}", f"resources.{flag}", to_str)
        t.map_setting(f"{tool}.time", "resources.time", _slurm_time_to_minutes)
        t.map_setting(f"{tool}.mem", "resources.memory_gb", _slurm_memory_to_gb)
        if gpu_type := re.fullmatch(r"gpu:([A-Za-z]\w*):\d+", t.get_value(f"{tool}.gres") or ""):
            t.set_target("resources.gpu_type", gpu_type[1], f"{tool}.gres")
        if cpus := t.get_value(f"{tool}.cpus_per_task", to_int):
            tasks = t.get_value(f"{tool}.ntasks_per_node", to_int)
            tasks = tasks or t.get_value(f"{tool}.ntasks", to_int, nodes) // max(nodes, 1)
            keys, why = prefix_keys(tool, "cpus_per_task ntasks_per_node ntasks"), "a node's CPUs, divided by its ranks"
            t.set_target("resources.cpus_per_rank", max(1, cpus * tasks // (per_node or 1)), keys, why)
        if account := t.get_value(f"{tool}.account"):
            t.config["cluster"] = {"account": account}
            t.mark_mapped(f"{tool}.account", "cluster.account")
        t.mark_not_needed(prefix_keys(tool, "job_name output error jobid"), why="Snakemake names jobs and logs")
    flags, variables = prefix_keys("launcher", _UNNEEDED_LAUNCHER_FLAGS), prefix_keys("env", _UNNEEDED_VARIABLES)
    t.mark_not_needed("sbatch.ntasks* srun.ntasks*", flags, variables, why="Shardline starts the ranks")
    why = "put the command, such as `apptainer exec --nv image.sif`, in `cluster.container`"
    t.mark_unsupported("container.*", why=why)


def read_referenced_file(t: ConfigTranslation, script: ParsedScript, path: str) -> tuple[str, str] | None:
    """Returns the location and text of a file that the script names, or None. A here-document wins over the disk.

    The location is the script's `file:line` for a here-document, and else the file's path. None means no such file.
    """
    for name, (line, text) in script.heredoc_files.items():
        if os.path.normpath(name) == os.path.normpath(path):
            return f"{t.request.source}:{line}", text
    path = t.request.resolve_path(path)
    return (path, Path(path).read_text(encoding="utf-8-sig", errors="replace")) if os.path.isfile(path) else None


def _find_launcher_index(command: ShellCommand) -> int | None:
    """Returns the index of the first word that is a launcher or a Python file, or None if nothing is launched."""
    if _IGNORED_COMMANDS.fullmatch(command.words[0]):
        return None
    words = enumerate(command.words)
    return next((at for at, word in words if _LAUNCHERS.fullmatch(Path(word).name) or word.endswith(".py")), None)


def _add_launch_command(t: ConfigTranslation, command: ShellCommand, script_text: str) -> str:
    """Adds the flags of `[srun ...] [CONTAINER ...] LAUNCHER ... PROGRAM ...`, and returns the program."""
    words, start, location = command.words, _find_launcher_index(command) or 0, f"{t.request.source}:{command.line}"
    container = next((at for at in range(start) if words[at] in ("singularity", "apptainer", "docker")), start)
    if words[0] == "srun":
        _add_flags(t, "srun.", words[1:container], location, "srun ")
    if container < start:
        t.add_setting("container.command", " ".join(words[container + 1 : start]), location, words[container])
    modules = [at + 1 for at in range(start, len(words) - 1) if words[at] == "-m"]
    if len(modules) > 1 and words[modules[0]].startswith("torch.distributed."):
        del modules[0]  # the first module is the launcher
    # The program is a Python file, or else a module, or else the launcher itself, as with `llamafactory-cli`.
    program = next((at for at in range(start, len(words)) if words[at].endswith(".py")), [*modules, start][0])
    launcher_flags = [word for word in words[start + 1 : program] if word != "launch"]
    _add_flags(t, "launcher.", launcher_flags, location, f"{Path(words[start]).name} ")
    _add_flags(t, "", words[program + 1 :], location, "", script_text)
    return words[program]


def _add_flags(t: ConfigTranslation, prefix: str, words: list[str], location: str, label: str, text: str = "") -> None:
    """Adds each flag as a setting whose key starts with `prefix`, and whose displayed name starts with `label`.

    A flag is located at the last line of the script `text` that mentions the flag, or else at `location`.
    """
    is_slurm = prefix in ("sbatch.", "srun.")
    for flag, values in _parse_flags(words, is_slurm):
        key = flag.lstrip("-").replace("-", "_")
        key = _SLURM_SHORT_FLAGS.get(key, key) if is_slurm else key
        mention = re.compile(rf"[^#]*{re.escape(flag)}(?![\w-])")
        numbers = [number for number, line in enumerate(text.splitlines(), 1) if mention.match(line)]
        value: Any = True if not values else values[0] if len(values) == 1 else values
        where = f"{t.request.source}:{numbers[-1]}" if flag and numbers else location
        t.add_setting(prefix + (key or "arguments"), value, where, label + (flag or "arguments"))


def _parse_flags(words: list[str], is_slurm: bool) -> list[tuple[str, list[str]]]:
    """Returns each flag with the values that follow it. Words before the first flag belong to the flag ""."""
    flags: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if is_slurm and re.match(r"-[A-Za-z][^=]", word) and word[1] in _SLURM_SHORT_FLAGS:  # -N2 means -N 2
            flags.append((word[:2], [word[2:]]))
        elif re.match(r"--\w|-[A-Za-z]", word):
            flag, *values = word.split("=", 1)
            flags.append((flag, values))
        else:
            flags[-1][1].append(word)
    return [(flag, values) for flag, values in flags if flag or values]


def _get_slurm_gpus_per_node(t: ConfigTranslation, tool: str) -> int | None:
    """Returns the GPUs per node that `tool`, "sbatch" or "srun", asks for."""
    for flag in ("gres", "gpus_per_node", "gpus"):
        setting = t.settings.get(f"{tool}.{flag}")
        if setting and (count := re.search(r"(?:^|:)(\d{1,4})$", str(setting.value))):
            nodes: int = t.get_value(f"{tool}.nodes", to_int, 1) if flag == "gpus" else 1
            return max(1, int(count[1]) // max(nodes, 1))
    return None


def _to_device_count(value: Any) -> int | None:
    """Converts Lightning's `--gpus`, a count or a list of ids. Returns None for -1 or "gpu", which mean all."""
    return len(to_str_list(value)) if "," in str(value) else None if str(value) in ("-1", "gpu") else to_int(value)


def _slurm_time_to_minutes(value: Any) -> int:
    """Converts any of SLURM's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = to_str(value).rpartition("-")
    parts = list(map(to_int, clock.split(":")))
    hours, minutes, seconds = [*parts, 0, 0][:3] if days or len(parts) == 3 else [0, *parts, 0][:3]
    return math.ceil(to_int(days or 0) * 1440 + hours * 60 + minutes + seconds / 60)


def _slurm_memory_to_gb(value: Any) -> float:
    if not (size := re.fullmatch(r"([1-9]\d{0,9})([MGT]?)B?", to_str(value).upper())):
        raise UnsupportedValueError("only a size such as 64G can be kept")
    return int(size[1]) * {"": 1e-3, "M": 1e-3, "G": 1.024, "T": 1048.576}[size[2]]
