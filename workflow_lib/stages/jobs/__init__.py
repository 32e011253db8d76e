"""What each stage may read. A job is the rule's one param, so a stage reruns when its job changes."""

from workflow_lib.stages.jobs import data, results, runs, sources  # noqa: F401 - importing them registers their jobs
from workflow_lib.stages.jobs.base import JOBS, Context, Job

__all__ = ["JOBS", "Context", "Job"]
