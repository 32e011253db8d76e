"""Writes rank 0's logs of a training: steps, validations, each rank's times, and TensorBoard scalars.

The store is the training's folder. An attempt is one launch of its processes, which the supervisor watches.
"""

import logging
import math
from typing import NamedTuple

from torch.utils.tensorboard import SummaryWriter

from workflow_lib.batching.generator import Step
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import fsync_path
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.steplog import StepLog, digest_sample_keys
from workflow_lib.training.store import RunStore
from workflow_lib.training.stragglers import StragglerDetector

MAX_SAMPLES_IN_ERROR = 16
"""The error about a loss that is not finite names at most this many of the step's samples."""

log = logging.getLogger(__name__)


class RankStepReport(NamedTuple):
    """Holds what one rank sends to rank 0 after each step."""

    reports_metrics: bool
    """Whether this rank's keys, tokens and loss count. Tensor- and pipeline-parallel ranks repeat one another's."""
    sample_keys: list[str]
    """The identifiers of this rank's samples in the step."""
    num_tokens: int
    """The number of tokens in this rank's samples in the step, without padding."""
    sums: dict[str, float]
    """The `loss` and the task's other values, summed over this rank's samples and not yet divided by their count."""
    phase_seconds: dict[str, float]
    """The time since the last report that the rank spent in each phase, such as `data` or `forward`."""
    got_sigterm: bool
    """Whether this rank has been sent SIGTERM, in which case all ranks save and stop."""


class MetricsLogger:
    """Appends to a training's logs. Entries after `resume_step` are dropped first, since those steps run again."""

    def __init__(self, store: RunStore, attempt: Attempt, resume_step: int) -> None:
        self._store = store
        self._steps = StepLog(store.step_log_path, resume_step)
        self._validations = StepLog(store.validation_log_path, resume_step)
        self._rank_times = StepLog(attempt.rank_times_path, 0)
        self._stragglers = StragglerDetector()
        self._tensorboard = SummaryWriter(store.tensorboard_dir, purge_step=resume_step + 1, flush_secs=30)

    def log_step(
        self, step: Step, lr: float, grad_norm: float | None, reports: list[RankStepReport], seconds: float
    ) -> None:
        """Logs a step and tells the supervisor of it. Raises if the loss or the gradient norm is not finite.

        A `grad_norm` of None means that fp16 overflowed and the step was skipped. It also warns of a rank that lags.
        """
        number, counted = step.number, [report for report in reports if report.reports_metrics]
        keys = [key for report in counted for key in report.sample_keys]
        means = {name: sum(report.sums[name] for report in counted) / step.targets for name in counted[0].sums}
        loss = means["loss"]
        if not math.isfinite(loss) or not math.isfinite(grad_norm or 0):
            raise ShardlineError(self._divergence_message(number, loss, grad_norm or math.inf))
        if grad_norm is None:
            log.info("Step %d overflowed in fp16 and changed nothing. The loss scale is lowered.", number)
        tokens, digest = sum(report.num_tokens for report in counted), digest_sample_keys(keys)
        scalars = {**means, "learning_rate": lr, "grad_norm": grad_norm}
        counts = {"samples": len(keys), "tokens": tokens, "consumed_samples": self._store.consumed_samples(number)}
        self._steps.append({"step": number, **scalars, **counts, "seconds": round(seconds, 6), "batch_digest": digest})
        scalars["tokens_per_second"] = tokens / seconds
        self._add_scalars("train", number, {name: value for name, value in scalars.items() if value is not None})
        self._log_rank_times(number, reports, seconds)
        events.send("step", step=number, loss=loss, tokens=tokens, seconds=seconds)

    def log_validation(self, step: int, data_digest: str, scores: dict[str, float]) -> None:
        """Logs a validation's scores, with the digest of the data that they were measured on."""
        self._validations.append({"step": step, "data": data_digest, **scores})
        shown = {name: value for name, value in scores.items() if name != "samples"}
        self._add_scalars("validation", step, shown)
        log.info("Validation at step %d: %s.", step, ", ".join(f"{name} {value:.4f}" for name, value in shown.items()))

    def flush(self) -> None:
        """Flushes the logs to disk. Call it before a save, so that no checkpoint is ahead of the logs."""
        self._tensorboard.flush()
        fsync_path(self._store.step_log_path)
        fsync_path(self._store.validation_log_path)

    def _add_scalars(self, group: str, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._tensorboard.add_scalar(f"{group}/{name}", value, step)

    def _log_rank_times(self, step: int, reports: list[RankStepReport], seconds: float) -> None:
        def time_in(*phases: str) -> list[float]:
            return [round(sum(report.phase_seconds.get(phase, 0) for phase in phases), 6) for report in reports]

        data, forward, tokens = time_in("data"), time_in("forward"), [report.num_tokens for report in reports]
        busy = time_in("data", "forward", "backward", "update", "pipeline")
        entry = {"step": step, "seconds": busy, "data_wait": data, "forward": forward, "tokens": tokens}
        self._rank_times.append(entry)
        self._stragglers.observe(data, forward, tokens, seconds)

    def _divergence_message(self, step: int, loss: float, grad_norm: float) -> str:
        store, saved = self._store, self._store.latest_resumable_step()
        read, indices = store.open_sample_reader(), store.plan.step_samples(step).tolist()
        sources = [read(index).source for index in indices[:MAX_SAMPLES_IN_ERROR]]
        more = f" and {len(indices) - len(sources)} more" if len(indices) > len(sources) else ""
        skip = f", or skip them with `resume_from: {store.checkpoint_dir(saved)}` and `skip_steps: {step - saved}`"
        return (
            f"The loss is {loss:.4g} and the gradient norm {grad_norm:.4g}, so training stops, and nothing of "
            f"this step is saved. Its samples are {', '.join(sources)}{more}. See them with `shardline peek RUN "
            f"--step {step}`. Lower training.learning_rate{skip if saved > store.spec.parent_step else ''}."
        )
