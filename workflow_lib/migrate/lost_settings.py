"""Finds the settings that a migration drops although they may affect the trained model.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain, repeat

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.migrate.translation import ConfigTranslation, MappingRow

_RESULT_NEUTRAL_PATTERNS = (
    # Where and how a job is started.
    "env.* command.* unresolved.* container.* sbatch.* srun.* launcher.* *trust_remote_code",
    # How the work is distributed, and its cost in time and memory.
    "*cp_size context_parallel_size expert_model_parallel_size sequence_parallel parallel.* dist_config* *fsdp*",
    "*activation_checkpointing* *recompute* *_workers *pin_memory *persistent_workers *prefetch* torch_compile*",
    "deepspeed.aio.* deepspeed.zero_optimization.* no_*_fusion use_distributed_optimizer distributed_timeout*",
    # What is saved, logged and measured during training.
    "save_* monitor val_check_interval check_val_every_n_epoch eval_strategy evaluation_strategy eval_steps",
    "*wandb* *swanlab* *comet* *tensorboard* *profil* *_logger* *csv_monitor*",
    "hub_* *hub_token push_to_hub disable_tqdm",
)
"""Matches the source's settings that are safe to drop. Any other, even an unknown one, may affect the model."""

_RESULT_AFFECTING_PREFIXES = ("model.", "task.", "data.", "training.", "batching.global_", "batching.cutoff_len")
"""Matches the keys of a Shardline run that affect the model."""


def check_lost_settings(t: ConfigTranslation, rows: Sequence[MappingRow]) -> Iterator[str]:
    """Yields a message for each unsupported setting that may affect the model, unless `--without` or `t.errors` has it.

    `rows` are `t.mapping_rows()`, after any conversion to MindSpeed-MM. `--without` names the settings whose loss the
    user accepts. Raises `ShardlineError` if one of its patterns matches no unsupported setting.
    """
    unsupported = [row.name for row in rows if row.status == "unsupported"]
    for pattern in t.request.without:
        if not any(_matches_flag_pattern(name, pattern) for name in unsupported):
            hint = did_you_mean(pattern, unsupported)
            raise ShardlineError(f"--without {pattern} names no unsupported setting. {hint}")
    neutral_keys = t.match_keys(*_RESULT_NEUTRAL_PATTERNS)
    removed = tuple(key for key, value in t.request.overrides.items() if value is None)
    for key, shardline_row, row in zip(chain(t.settings, repeat("")), t.mapping_rows(), rows, strict=False):
        if shardline_row.status == "mapped":  # Shardline has the setting, so only the export can lose it
            targets = [target for target in shardline_row.targets if not target.startswith(removed)]
            affects_result = any(target.startswith(_RESULT_AFFECTING_PREFIXES) for target in targets)
        else:
            affects_result = key not in neutral_keys and t.settings[key].value is not None
        is_accepted = any(_matches_flag_pattern(row.name, pattern) for pattern in t.request.without)
        if row.status == "unsupported" and affects_result and key not in t.keys_with_errors and not is_accepted:
            fix = f"To accept the loss, give --without {row.name.lstrip('-')}."
            yield f"{row.place}: {row.name} may decide the result, and is lost: {row.why}. {fix}"


def _matches_flag_pattern(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lstrip("-"), pattern.lstrip("-"))
