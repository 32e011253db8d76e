"""Finds the settings that a migration loses, and that may have decided the source's result."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.migrate.translation import ConfigTranslation, MappingRow

_RESULT_NEUTRAL_PATTERNS = (
    # Where and how a job is started.
    "env.* command.* remark.* container.* sbatch.* srun.* launcher.* *trust_remote_code",
    # How the work is spread, and what it costs in time and memory.
    "*cp_size context_parallel_size expert_model_parallel_size sequence_parallel parallel.* dist_config* *fsdp*",
    "*activation_checkpointing* *recompute* *_workers *pin_memory *persistent_workers *prefetch* torch_compile*",
    "deepspeed.aio.* deepspeed.zero_optimization.* no_*_fusion use_distributed_optimizer distributed_timeout*",
    # What is saved, logged and measured on the way.
    "save_* monitor val_check_interval check_val_every_n_epoch eval_strategy evaluation_strategy eval_steps",
    "*wandb* *swanlab* *comet* *tensorboard* *profil* *_logger* *csv_monitor*",
    "hub_* *hub_token push_to_hub disable_tqdm",
)
"""Patterns of `Translation.given`. Any other setting, an unknown one too, is taken to decide the result."""

_RESULT_AFFECTING_PREFIXES = ("model.", "task.", "data.", "training.", "batching.global_", "batching.cutoff_len")


def check_lost_settings(t: ConfigTranslation, rows: Sequence[MappingRow]) -> Iterator[str]:
    """Yields a problem for each such setting that `--without` does not name. `rows` are the final ones."""
    before, keys = t.mapping_rows(), [*t.settings, *[""] * len(rows)]
    removed = tuple(key for key, value in t.request.overrides.items() if value is None)
    unsupported = [row.name for row in rows if row.status == "unsupported"]
    for pattern in t.request.without:
        if not any(_matches_flag_pattern(name, pattern) for name in unsupported):
            raise ShardlineError(
                f"--without {pattern} names no unsupported setting. {did_you_mean(pattern, unsupported)}"
            )
    for key, ours, row in zip(keys, before, rows, strict=False):
        if ours.status == "mapped":  # Shardline has it, and the tool that is written for does not
            may_decide = any(
                to.startswith(_RESULT_AFFECTING_PREFIXES) and not to.startswith(removed) for to in ours.targets
            )
        else:
            is_harmless = any(fnmatchcase(key, each) for line in _RESULT_NEUTRAL_PATTERNS for each in line.split())
            may_decide = not is_harmless and t.settings[key].value is not None
        is_reported = any(blocker.startswith(f"{row.place}: {row.name} is ") for blocker in t.errors)
        is_accepted = any(_matches_flag_pattern(row.name, pattern) for pattern in t.request.without)
        if row.status == "unsupported" and may_decide and not is_reported and not is_accepted:
            yield (
                f"{row.place}: {row.name} may decide the result, and is lost: {row.why}. "
                f"To accept that, give --without {row.name.lstrip('-')}."
            )


def _matches_flag_pattern(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lstrip("-"), pattern.lstrip("-"))
