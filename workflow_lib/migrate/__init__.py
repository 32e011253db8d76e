"""Implements `shardline migrate`: converts other tools' configs to Shardline's, and Shardline's to MindSpeed-MM's.

The "source" is the other tool's config or launch script. Start at `migration.migrate_source`. `dispatch` picks one
translator per tool (`fengshen`, `megatron`, `llama_factory`, ...). Each translator fills in a
`translation.ConfigTranslation`, passed as `t`, which records what became of every setting of the source.
"""
