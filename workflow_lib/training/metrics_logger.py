"""Writes rank 0's logs of a training: steps, validations, each rank's times, and TensorBoard scalars.

The store is the training's folder. An attempt is one launch of its processes, which the supervisor watches.
"""

import logging
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from torch.utils.tensorboard import SummaryWriter

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import fsync_path
from workflow_lib.core.formatting import format_score
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.step_reports import StepReport
from workflow_lib.training.steplog import StepLog, digest_sample_keys
from workflow_lib.training.store import RunStore
from workflow_lib.training.stragglers import StragglerDetector

MAX_SAMPLES_IN_ERROR = 16
"""The error about a loss that is not finite names at most this many of the step's samples."""

log = logging.getLogger(__name__)


class MetricsLogger:
    """Appends to a training's logs. Entries after `resume_step` are dropped first, since those steps run again.

    Steps are written by a thread, since a shared filesystem can take longer for a line than a GPU takes for a step.
    `peak_flops` is the rate of all ranks' devices together, which the MFU is a fraction of.
    """

    def __init__(self, store: RunStore, attempt: Attempt, resume_step: int, peak_flops: float) -> None:
        self._peak_flops = peak_flops
        self._thread = ThreadPoolExecutor(1, "step-log")
        self._writes: deque[Future[None]] = deque()
        self._has_failed = False
        self._store = store
        self._steps = StepLog(store.step_log_path, resume_step)
        self._validations = StepLog(store.validation_log_path, resume_step)
        self._rank_times = StepLog(attempt.rank_times_path, 0)
        self._stragglers = StragglerDetector()
        self._tensorboard = SummaryWriter(store.tensorboard_dir, purge_step=resume_step + 1, flush_secs=30)

    def log_step(self, report: StepReport) -> None:
        """Queues a step for the logs. Raises if its loss or gradient norm is not finite, or an earlier write failed."""
        if not report.is_finite:
            raise ShardlineError(self._divergence_message(report))
        self._writes.append(self._thread.submit(self._write_step, report))
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def log_validation(self, step: int, data_digest: str, scores: dict[str, float]) -> None:
        """Logs a validation's scores, with the digest of the data that they were measured on."""
        self._wait_for_writes()
        self._validations.append({"step": step, "data": data_digest, **scores})
        shown = {name: value for name, value in scores.items() if name != "samples"}
        self._add_scalars("validation", step, shown)
        listed = ", ".join(f"{name} {format_score(name, value)}" for name, value in shown.items())
        log.info("Validation at step %d: %s.", step, listed)

    def flush(self) -> None:
        """Flushes the logs to disk. Call it before a save, so that no checkpoint is ahead of the logs."""
        self._wait_for_writes()
        self._tensorboard.flush()
        fsync_path(self._store.step_log_path)
        fsync_path(self._store.validation_log_path)

    def close(self) -> None:
        """Waits until the queued steps are written, and ends the thread."""
        self._thread.shutdown()

    def _wait_for_writes(self) -> None:
        while self._writes:
            self._writes.popleft().result()

    def _write_step(self, report: StepReport) -> None:
        """Logs a step, tells the supervisor of it, and warns of a rank that lags."""
        if self._has_failed:  # a later line would hide the gap
            return
        self._has_failed = True
        number, seconds, keys = report.number, report.seconds, report.sample_keys
        if report.grad_norm is None:
            log.info("Step %d overflowed in fp16 and changed nothing. The loss scale is lowered.", number)
        tokens = int(report.sum_over_ranks("tokens"))
        scalars = {**report.means, "learning_rate": report.learning_rate, "grad_norm": report.grad_norm}
        counts = {"samples": len(keys), "tokens": tokens, "consumed_samples": self._store.consumed_samples(number)}
        speed = {
            "tokens_per_second": round(tokens / seconds, 1),
            "mfu": float(f"{report.sum_over_ranks('flops') / seconds / self._peak_flops:.4g}"),
            "peak_memory": int(report.ranks["peak_memory"].max()),
        }
        measured = {"seconds": round(seconds, 6), **speed}
        self._steps.append({"step": number, **scalars, **counts, **measured, "batch_digest": digest_sample_keys(keys)})
        self._add_scalars(
            "train", number, {name: value for name, value in (scalars | speed).items() if value is not None}
        )
        self._log_rank_times(report)
        events.send("step", step=number, loss=report.means["loss"], tokens=tokens, seconds=seconds)
        self._has_failed = False

    def _add_scalars(self, group: str, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._tensorboard.add_scalar(f"{group}/{name}", value, step)

    def _log_rank_times(self, report: StepReport) -> None:
        busy, data, forward = (
            report.ranks[f"{name}_seconds"].round(6).tolist() for name in ("busy", "data", "forward")
        )
        tokens = report.ranks["tokens"].astype(int).tolist()
        entry = {"step": report.number, "seconds": busy, "data_wait": data, "forward": forward, "tokens": tokens}
        self._rank_times.append(entry)
        self._stragglers.observe(data, forward, tokens, report.seconds)

    def _divergence_message(self, report: StepReport) -> str:
        step, loss, grad_norm = report.number, report.means["loss"], report.grad_norm or math.inf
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
