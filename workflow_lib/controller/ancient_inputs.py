"""Mends how Snakemake decides what to rerun behind an `ancient` input.

It does not examine the descendants of a job that must run, since it expects them all to rerun. But it passes no rerun
along an `ancient` input. So a changed job behind such an input would be left as it is, and the workflow would exit 0.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from snakemake.dag import DAG


@cache  # once, however many modules are ours
def examine_jobs_behind_ancient_inputs() -> None:
    """Snakemake has no hook for it, so this narrows the search with which it picks the jobs to pass over."""
    stock = DAG.update_needrun

    async def update_needrun(dag: Any, *arguments: Any, **keywords: Any) -> None:
        dag.bfs = _reached_by_reruns
        try:
            await stock(dag, *arguments, **keywords)
        finally:
            del dag.bfs

    DAG.update_needrun = update_needrun


def _reached_by_reruns(depending: Any, first: Any) -> Iterator[Any]:
    """Yields a job and its descendants, but for those that only `ancient` inputs lead to."""
    found, waiting = {first}, [first]
    while waiting:
        yield (job := waiting.pop())
        for child, files in depending[job].items():
            if child not in found and not all(file.is_ancient for file in files):
                found.add(child)
                waiting.append(child)
