"""Compares the memory that a run needs with what it will have, and says what to change if it does not fit."""

import logging
import math
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from workflow_lib.checks.memory_needs import GPU_CONTEXT_BYTES, GPU_PROCESS_BYTES, PROCESS_BYTES, MemoryEstimator
from workflow_lib.checks.memory_savings import apply_changes, find_smallest_change, format_changes
from workflow_lib.checks.report import CheckReport
from workflow_lib.checks.workloads import SyntheticWorkload, Workload
from workflow_lib.config.cluster import ClusterSettings, MemoryRequest
from workflow_lib.config.problems import ConfigProblem
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.core.findings import Severity
from workflow_lib.core.formatting import format_bytes, format_count
from workflow_lib.inference.device_map import WEIGHTS_SHARE

DEFAULT_GPU_MEMORY_GB = 80
"""The memory that a GPU is assumed to have if `gpu_memory_gb` is not set."""
HOST_MARGIN, HOST_SPARE_GB = 1.25, 2
"""A job asks for this multiple of the host memory that it needs, and this much more for its data and results."""
SHORT_SAMPLE_LENGTH = 8
"""Without data, a run is refused only if it does not fit even with samples of this many tokens."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryLimits:
    """Holds the memory that a run will have, with words that say where each figure comes from."""

    gpu_bytes: float | None
    """The memory of one GPU, or None on a CPU."""
    gpu_source: str
    node_bytes: float
    """A node's host memory. It is infinite where the job will ask for what it needs."""
    node_source: str
    is_local: bool = False
    """Whether the run is to train on this machine, and not in a SLURM job."""

    @classmethod
    def for_cluster(cls, run: RunSettings, cluster: ClusterSettings) -> Self:
        """Returns the limits that the run's `resources` give a SLURM job."""
        wanted = run.resources.with_defaults(cluster.gpu_jobs)
        on_gpu = run.parallel.device != "cpu" and cluster.gpu_allocation(run.resources, run.parallel).gpus > 0
        gpu_bytes = 1e9 * (wanted.gpu_memory_gb or DEFAULT_GPU_MEMORY_GB) if on_gpu else None
        source = "in" if wanted.gpu_memory_gb else "that is assumed without"
        return cls(
            gpu_bytes,
            f"{source} `resources.gpu_memory_gb`",
            1e9 * (wanted.memory_gb or math.inf),
            "in `resources.memory_gb`",
        )

    @classmethod
    def for_this_machine(cls, run: RunSettings) -> Self:
        """Returns the memory of this machine, and of its first GPU if the run would use one."""
        on_gpu = run.parallel.device != "cpu" and torch.cuda.is_available()
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory if on_gpu else None
        return cls(gpu_bytes, "of this machine's GPU", psutil.virtual_memory().total, "of this machine", is_local=True)


class MemoryChecker:
    """Checks the memory of the run `name`, and adds the figures and any problem to `report`."""

    def __init__(
        self, name: str, run: RunSettings, workload: Workload, limits: MemoryLimits, report: CheckReport
    ) -> None:
        self._name, self._run, self._limits, self._report = name, run, limits, report
        self._estimator = MemoryEstimator(workload, run, on_gpu=limits.gpu_bytes is not None)

    def check(self, will_train: bool) -> MemoryRequest:
        """Returns what the run's jobs should ask for. Training is checked only if the run `will_train`."""
        train_gb = self._check_training() if will_train else None
        predict_gb, predict_gpus = self._check_prediction()
        if failure := self._estimator.failure:
            why = f"the model cannot be rehearsed ({failure}), so its activations are from a formula"
            self._report.skipped["memory"].append(f"{self._name}: {why}")
        return MemoryRequest(train_gb=train_gb, predict_gb=predict_gb, predict_gpus=predict_gpus)

    def _check_training(self) -> int:
        run, estimator = self._run, self._estimator
        needs, batch = estimator.estimate_training(run), estimator.workload.find_heaviest(run)[0]
        is_made_up = isinstance(estimator.workload, SyntheticWorkload)
        origin = "made up, without the task's head or media" if is_made_up else "the plan's heaviest"
        self._note(f"a micro-batch of {batch} ({origin}) is rehearsed in {estimator.precision}")
        if run.parallel.for_rehearsal().engine != run.parallel.engine:
            self._note(f"the weights, gradients and optimizer state of {run.parallel.engine} are from a formula")
        if needs.gpu:
            self._note(f"a GPU needs {needs.gpu}")
        else:
            self._note(f"a rank's tensors take {needs.rank}")
        self._note(f"a node's host needs {needs.node}")
        if excess := self._describe_excess(run):
            # Real samples may be shorter than made-up ones, and a formula may be wrong.
            is_certain = self._describe_excess(run, with_activations=False) or not (is_made_up or estimator.failure)
            is_certain = is_certain or (not estimator.failure and not self._fits_short_samples())
            doubt = ", by a formula" if estimator.failure else ", if the samples are as long as `cutoff_len` allows"
            self._add_problem(
                f"{excess}{'' if is_certain else doubt}. {self._advise()}", "error" if is_certain else "warning"
            )
        return _to_request_gb(needs.node.total)

    def _check_prediction(self) -> tuple[int, int]:
        """Returns the host memory and the number of GPUs that `predict` needs."""
        usage, gpu_bytes = self._estimator.estimate_prediction(self._run), self._limits.gpu_bytes
        if gpu_bytes is None:
            self._note(f"predict needs {usage}")
            return _to_request_gb(PROCESS_BYTES + max(usage.total, usage["weights"] / WEIGHTS_SHARE)), 0
        wanted = math.ceil(usage["weights"] / WEIGHTS_SHARE / max(gpu_bytes - GPU_CONTEXT_BYTES, 1))
        gpus = min(wanted, self._run.parallel.ranks_per_node)
        self._note(f"predict needs {usage}, and gets {format_count(gpus, 'GPU')}")
        peak = min(usage["weights"], WEIGHTS_SHARE * gpu_bytes) + usage["activations"]
        if peak > gpu_bytes and not self._report.errors:
            why = f"predict needs {format_bytes(peak)} on a GPU, if the held-out samples fill a micro-batch."
            self._add_problem(f"{why} Lower `batching.micro_batch_tokens`.", "warning")
        elif gpus < wanted and not self._report.errors:
            why = f"predict gets the run's {format_count(gpus, 'GPU')}, but the exported weights need {wanted}."
            slow = "It will read the other layers from disk for each batch, which is slow."
            self._add_problem(f"{why} {slow} To avoid that, raise `ranks_per_node`.", "warning")
        reading = self._estimator.preloaded_bytes + self._estimator.tensor_read_bytes
        return _to_request_gb(GPU_PROCESS_BYTES + reading), gpus

    def _describe_excess(
        self, run: RunSettings, with_activations: bool = True, estimator: MemoryEstimator | None = None
    ) -> str | None:
        """Says which limit the run exceeds, or returns None if it fits."""
        needs, limits = (estimator or self._estimator).estimate_training(run, with_activations), self._limits
        if limits.gpu_bytes and needs.gpu.total > limits.gpu_bytes:
            return f"a GPU needs {needs.gpu}, more than the {format_bytes(limits.gpu_bytes)} {limits.gpu_source}"
        if needs.node.total > limits.node_bytes:
            return f"a node needs {needs.node}, more than the {format_bytes(limits.node_bytes)} {limits.node_source}"
        return None

    def _fits_short_samples(self) -> bool:
        workload = SyntheticWorkload(self._estimator.workload.builder, SHORT_SAMPLE_LENGTH)
        run = apply_changes(self._run, {"batching.micro_batch_size": 1})
        return not self._describe_excess(run, estimator=MemoryEstimator(workload, run, self._estimator.on_gpu))

    def _advise(self) -> str:
        """Returns the fix, as the last sentence or two of the problem's message."""
        limits, estimator = self._limits, self._estimator
        needs = estimator.estimate_training(self._run)
        if not limits.is_local and needs.gpu.total <= (limits.gpu_bytes or 0):
            return f"Set `resources.memory_gb` to {_to_request_gb(needs.node.total)}, or leave it out."

        def fits(run: RunSettings) -> bool:
            for with_activations in (False, True):  # the first is a lower bound, which costs no rehearsal
                needs = estimator.estimate_training(run, with_activations)
                if needs.gpu.total > (limits.gpu_bytes or 0) or (
                    limits.is_local and needs.node.total > limits.node_bytes
                ):
                    return False
            return True

        log.info("%s does not fit. Rehearsing other settings, which can take a minute or two.", self._name)
        layers = self._report.layer_patterns.get(self._name)
        if changes := find_smallest_change(self._run, fits, estimator.workload.longest, layers, not limits.is_local):
            needed = estimator.estimate_training(apply_changes(self._run, changes)).node.total
            return format_changes(
                changes | ({"resources.memory_gb": _to_request_gb(needed)} if needed > limits.node_bytes else {})
            )
        larger = "train on a cluster, with `--profile slurm`" if limits.is_local else "use larger GPUs"
        return f"Lower `batching.cutoff_len`, use `training.lora` or a smaller model, or {larger}."

    def _note(self, line: str) -> None:
        self._report.evidence["memory"].append(f"{self._name}: {line}")

    def _add_problem(self, message: str, severity: Severity) -> None:
        self._report.problems.append(
            ConfigProblem("memory", ("runs", self._name, "parallel"), message, severity=severity)
        )


def _to_request_gb(needed_bytes: float) -> int:
    return math.ceil(HOST_MARGIN * needed_bytes / 1e9) + HOST_SPARE_GB
