"""The records that rank 0 keeps of a training: steps, validations, rank times and TensorBoard curves."""

import logging
import math
from dataclasses import dataclass

from torch.utils.tensorboard import SummaryWriter

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import fsync_path
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.steplog import StepLog, digest_sample_keys
from workflow_lib.training.store import RunStore
from workflow_lib.training.stragglers import StragglerDetector

MAX_SAMPLES_IN_ERROR = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankStepReport:
    reports_metrics: bool
    """Whether its keys, tokens and loss count. Tensor and pipeline ranks repeat one another's."""
    sample_keys: list[str]
    num_tokens: int
    loss: float
    phase_seconds: dict[str, float]
    got_sigterm: bool


class MetricsLogger:
    def __init__(self, store: RunStore, attempt: Attempt, resume_step: int) -> None:
        self._store = store
        self._steps = StepLog(store.step_log_path, resume_step)
        self._validations = StepLog(store.validation_log_path, resume_step)
        self._rank_times = StepLog(attempt.rank_times_path, 0)
        self._stragglers = StragglerDetector()
        # Hides the steps that an earlier attempt made after its last checkpoint.
        self._tensorboard = SummaryWriter(store.tensorboard_dir, purge_step=resume_step + 1, flush_secs=30)

    def log_step(
        self,
        step: int,
        num_targets: int,
        lr: float,
        grad_norm: float | None,
        reports: list[RankStepReport],
        seconds: float,
    ) -> None:
        shares = [report for report in reports if report.reports_metrics]
        keys = [key for share in shares for key in share.sample_keys]
        loss, tokens = sum(share.loss for share in shares) / num_targets, sum(share.num_tokens for share in shares)
        if not math.isfinite(loss) or not math.isfinite(grad_norm or 0):
            raise ShardlineError(self._divergence_message(step, loss, grad_norm or math.inf))
        if grad_norm is None:
            log.info("Step %d overflowed in fp16 and changed nothing. The loss scale is lowered.", step)
        self._steps.append(
            {
                "step": step,
                "loss": loss,
                "learning_rate": lr,
                "grad_norm": grad_norm,
                "samples": len(keys),
                "tokens": tokens,
                "consumed_samples": self._store.consumed_samples(step),
                "seconds": round(seconds, 6),
                "batch_digest": digest_sample_keys(keys),
            }
        )
        curves = {"loss": loss, "learning_rate": lr, "grad_norm": grad_norm, "tokens_per_second": tokens / seconds}
        self._add_scalars("train", step, {name: value for name, value in curves.items() if value is not None})
        self._log_rank_times(step, reports, seconds)
        events.send("step", step=step, loss=loss, tokens=tokens, seconds=seconds)

    def log_validation(self, step: int, data_digest: str, scores: dict[str, float]) -> None:
        self._validations.append({"step": step, "data": data_digest, **scores})
        shown = {name: value for name, value in scores.items() if name != "samples"}
        self._add_scalars("validation", step, shown)
        log.info("Validation at step %d: %s.", step, ", ".join(f"{name} {value:.4f}" for name, value in shown.items()))

    def flush(self) -> None:
        """Before a save, so that no checkpoint is ahead of the records."""
        self._tensorboard.flush()
        fsync_path(self._store.step_log_path)
        fsync_path(self._store.validation_log_path)

    def _add_scalars(self, group: str, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._tensorboard.add_scalar(f"{group}/{name}", value, step)

    def _log_rank_times(self, step: int, reports: list[RankStepReport], seconds: float) -> None:
        def spent(*phases: str) -> list[float]:
            return [round(sum(report.phase_seconds.get(phase, 0) for phase in phases), 6) for report in reports]

        data, forward, tokens = spent("data"), spent("forward"), [report.num_tokens for report in reports]
        whole = spent("data", "forward", "backward", "update", "pipeline")
        self._rank_times.append(
            {"step": step, "seconds": whole, "data_wait": data, "forward": forward, "tokens": tokens}
        )
        self._stragglers.observe(data, forward, tokens, seconds)

    def _divergence_message(self, step: int, loss: float, grad_norm: float) -> str:
        read, samples = self._store.open_sample_reader(), self._store.plan.step_samples(step).tolist()
        sources = [read(sample).source for sample in samples[:MAX_SAMPLES_IN_ERROR]]
        saved = self._store.latest_resumable_step()
        past = f", or step over them with `resume_from: {self._store.checkpoint_dir(saved)}` and `skip_steps: {step - saved}`"
        more = f" and {len(samples) - len(sources)} more" if len(samples) > len(sources) else ""
        return (
            f"The loss is {loss:.4g} and the gradient norm {grad_norm:.4g}, so training stops, and nothing of "
            f"this step is saved. Its samples are {', '.join(sources)}{more}. See them with `shardline peek RUN "
            f"--step {step}`. Lower training.learning_rate{past if saved > self._store.spec.parent_step else ''}."
        )
