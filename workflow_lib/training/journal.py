"""The records that rank 0 keeps of a training: steps, validations, rank times and TensorBoard curves."""

import logging
import math
from dataclasses import dataclass

from torch.utils.tensorboard import SummaryWriter

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import sync
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.steplog import StepLog, batch_digest
from workflow_lib.training.store import Store
from workflow_lib.training.stragglers import StragglerWatch

NAMED_SAMPLES = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankReport:
    speaks: bool
    """Whether its keys, tokens and loss count. Tensor and pipeline ranks repeat one another's."""
    keys: list[str]
    tokens: int
    loss: float
    seconds: dict[str, float]
    terminated: bool


class Journal:
    def __init__(self, store: Store, attempt: Attempt, resume_step: int) -> None:
        self._store = store
        self._steps = StepLog(store.steps, resume_step)
        self._validations = StepLog(store.validations, resume_step)
        self._rank_times = StepLog(attempt.rank_times, 0)
        self._stragglers = StragglerWatch()
        # Hides the steps that an earlier attempt made after its last checkpoint.
        self._curves = SummaryWriter(store.tensorboard, purge_step=resume_step + 1, flush_secs=30)

    def step(
        self, step: int, targets: int, rate: float, grad_norm: float | None, reports: list[RankReport], seconds: float
    ) -> None:
        shares = [report for report in reports if report.speaks]
        keys = [key for share in shares for key in share.keys]
        loss, tokens = sum(share.loss for share in shares) / targets, sum(share.tokens for share in shares)
        if not math.isfinite(loss) or not math.isfinite(grad_norm or 0):
            raise ShardlineError(self._diverged(step, loss, grad_norm or math.inf))
        if grad_norm is None:
            log.info("Step %d overflowed in fp16 and changed nothing. The loss scale is lowered.", step)
        self._steps.append(
            {
                "step": step,
                "loss": loss,
                "learning_rate": rate,
                "grad_norm": grad_norm,
                "samples": len(keys),
                "tokens": tokens,
                "consumed_samples": self._store.consumed_samples(step),
                "seconds": round(seconds, 6),
                "batch_digest": batch_digest(keys),
            }
        )
        curves = {"loss": loss, "learning_rate": rate, "grad_norm": grad_norm, "tokens_per_second": tokens / seconds}
        self._draw("train", step, {name: value for name, value in curves.items() if value is not None})
        self._record_ranks(step, reports, seconds)
        events.send("step", step=step, loss=loss, tokens=tokens, seconds=seconds)

    def validation(self, step: int, data: str, scores: dict[str, float]) -> None:
        self._validations.append({"step": step, "data": data, **scores})
        shown = {name: value for name, value in scores.items() if name != "samples"}
        self._draw("validation", step, shown)
        log.info("Validation at step %d: %s.", step, ", ".join(f"{name} {value:.4f}" for name, value in shown.items()))

    def flush(self) -> None:
        """Before a save, so that no checkpoint is ahead of the records."""
        self._curves.flush()
        sync(self._store.steps)
        sync(self._store.validations)

    def _draw(self, group: str, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._curves.add_scalar(f"{group}/{name}", value, step)

    def _record_ranks(self, step: int, reports: list[RankReport], seconds: float) -> None:
        def spent(*phases: str) -> list[float]:
            return [round(sum(report.seconds.get(phase, 0) for phase in phases), 6) for report in reports]

        data, forward, tokens = spent("data"), spent("forward"), [report.tokens for report in reports]
        whole = spent("data", "forward", "backward", "update", "pipeline")
        self._rank_times.append(
            {"step": step, "seconds": whole, "data_wait": data, "forward": forward, "tokens": tokens}
        )
        self._stragglers.observe(data, forward, tokens, seconds)

    def _diverged(self, step: int, loss: float, grad_norm: float) -> str:
        read, samples = self._store.sample_reader(), self._store.plan.samples(step).tolist()
        sources = [read(sample).source for sample in samples[:NAMED_SAMPLES]]
        saved = self._store.newest_resumable()
        past = (
            f", or step over them with `resume_from: {self._store.checkpoint(saved)}` and `skip_steps: {step - saved}`"
        )
        more = f" and {len(samples) - len(sources)} more" if len(samples) > len(sources) else ""
        return (
            f"The loss is {loss:.4g} and the gradient norm {grad_norm:.4g}, so training stops, and nothing of "
            f"this step is saved. Its samples are {', '.join(sources)}{more}. See them with `shardline peek RUN "
            f"--step {step}`. Lower training.learning_rate{past if saved > self._store.spec.inherited_steps else ''}."
        )
