"""Submits each group of jobs as one SLURM job, and tells Snakemake how each job of the group ended.

Snakemake's `group` directive would not do: when one job of such a group fails, Snakemake deletes the outputs of all of
them and gives up on whatever follows any of them. Here Snakemake schedules single jobs, as on one machine. Their group
is submitted when the first of them starts, and is submitted again with only the jobs that are left.

A node is one of Snakemake's jobs, and a `Job` is Shardline's description of the work that it does.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller import snakemake_internals as internals
from workflow_lib.controller.group_requests import build_request
from workflow_lib.controller.job_groups import Dependencies, JobGroup, Node, plan_groups
from workflow_lib.controller.resubmission import Ending, JobRetries, ResubmissionPolicy
from workflow_lib.controller.slurm_executor import GroupSubmission, SlurmExecutor
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.formatting import format_count
from workflow_lib.stages.jobs import Job


class GroupScheduler:
    """Stands between Snakemake's `scheduler` and its SLURM executor for the nodes in `jobs`.

    Snakemake's main thread asks which nodes may start, and starts them. The executor's thread reports the
    SLURM jobs that end.
    """

    def __init__(
        self,
        scheduler: Any,
        snapshot: ConfigSnapshot,
        jobs: Mapping[Node, Job],
        dependencies: Dependencies,
        trainings: ResubmissionPolicy,
        on_local: Callable[[Iterable[Node]], None],
    ) -> None:
        """`on_local` is told the nodes that will run on this machine after all, once that is decided."""
        self._scheduler, self._snapshot, self._jobs, self._dependencies = scheduler, snapshot, jobs, dependencies
        self._executor = SlurmExecutor(internals.get_remote_executor(scheduler), dependencies, self._on_end)
        self._trainings, self._retries, self._on_local = (
            trainings,
            defaultdict[JobGroup, JobRetries](JobRetries),
            on_local,
        )
        # The groups depend on the size of the data, so they are formed only once it has been downloaded.
        converts = (node for node, job in jobs.items() if job.stage == "convert")
        self._downloads: set[Node] | None = {other for node in converts for other in dependencies[node]}
        self._group_of: dict[Node, JobGroup] = {}
        self._local: set[Node] = set()
        self._limits_of = cache(slurm.read_partition_limits)
        self._lock = threading.Lock()
        self._ready: dict[JobGroup, list[list[Node]]] = {}  # with the branches to submit
        self._submitted: set[JobGroup] = set()
        self._started: set[Node] = set()  # what Snakemake takes to be running
        self._outcomes: dict[Node, bool] = {}  # whether each succeeded, until Snakemake is told
        self._postponed: set[Node] = set()
        internals.intercept_jobs(scheduler, self._filter_ready, self._start, self._local)
        internals.retry_while(self._should_retry)

    def _filter_ready(self, nodes: Collection[Node]) -> list[Node]:
        """Returns those of Snakemake's ready nodes that may start now: their group is submitted, or can be."""
        blocked = internals.find_blocked_jobs(self._scheduler)
        if self._downloads is not None:
            if not all(node in blocked or internals.is_finished(node) for node in self._downloads):
                return [node for node in nodes if node not in self._jobs]
            self._form_groups()
        with self._lock:
            groups = {self._group_of[node] for node in nodes if node in self._group_of}
            waiting = groups - self._submitted
            # Snakemake must first learn all outcomes of the last submission, which decide what is left to submit.
            unsettled = [*self._scheduler.running, *filter(self._outcomes.__contains__, nodes)]
            left = {
                group: self._list_left(group, blocked) for group in waiting - set(map(self._group_of.get, unsettled))
            }
            self._ready = {group: branches for group, branches in left.items() if self._has_inputs(branches)}
            waiting -= self._ready.keys()
            return [node for node in nodes if node in self._outcomes or self._group_of.get(node) not in waiting]

    def _form_groups(self) -> None:
        groups, self._downloads = plan_groups(self._snapshot, self._jobs, self._dependencies), None
        self._group_of = {node: group for group in groups if not group.is_local for node in group.nodes}
        self._local.update(self._jobs.keys() - self._group_of.keys())
        self._on_local(self._local)

    def _start(self, nodes: Iterable[Node]) -> list[Node]:
        """Submits the groups of the nodes that Snakemake starts. Returns the nodes that are in no group."""
        own, others = list[Node](), list[Node]()
        for node in nodes:
            (own if node in self._group_of else others).append(node)
        with self._lock:
            self._started.update(own)
            ready = {group: self._ready.pop(group) for group in map(self._group_of.get, own) if group in self._ready}
            self._submitted.update(ready)
        for node in own:
            node.log_info()
        for group, branches in ready.items():
            self._submit(group, branches)
        self._report_outcomes()
        return others

    def _should_retry(self, node: Node) -> bool:
        """Returns whether a node that was just reported as failed is in fact to be submitted again."""
        with self._lock:
            is_postponed = node in self._postponed
            self._postponed.discard(node)
            return is_postponed

    def _list_left(self, group: JobGroup, blocked: Collection[Node]) -> list[list[Node]]:
        def is_left(node: Node) -> bool:
            return node not in blocked and not internals.is_finished(node)

        return [left for branch in group.branches if (left := list(filter(is_left, branch)))]

    def _has_inputs(self, branches: list[list[Node]]) -> bool:
        nodes = {node for branch in branches for node in branch}
        return all(
            other in nodes or internals.is_finished(other) for node in nodes for other in self._dependencies[node]
        )

    def _submit(self, group: JobGroup, branches: list[list[Node]]) -> None:
        request = build_request(self._snapshot, branches, self._jobs, internals.evaluate_resources, self._limits_of)
        limits = self._limits_of(request.resources.get("slurm_partition"))
        submission = GroupSubmission(self._retries[group].enlarge(request, limits))
        with self._lock:
            for node in submission.nodes:
                self._outcomes.pop(node, None)
        self._executor.submit(submission, [self._jobs[node] for node in submission.nodes])
        if submission.job_id:
            counts = Counter(self._jobs[node].stage for node in submission.nodes)
            stages = ", ".join(f"{stage} ({count})" if count > 1 else stage for stage, count in counts.items())
            resources = submission.request.describe_resources()
            console.print(f"Submitted {request.name} as SLURM job {submission.job_id}, with {resources}: {stages}.")

    def _on_end(self, submission: GroupSubmission, ending: Ending | None) -> None:
        """Decides each node's outcome. A node that gets none is submitted again. `ending` is None if sbatch refused."""
        group, name = self._group_of[submission.nodes[0]], submission.request.name
        succeeded, failed = submission.sort_nodes(self._dependencies)
        resubmitted = self._choose_resubmitted(submission, group, failed, ending) if ending and failed else []
        if left := len(submission.nodes) - len(succeeded) if not failed else 0:
            console.print(f"SLURM job {submission.job_id} ({name}) left {format_count(left, 'job')} for another one.")
        elif not failed:
            console.print(f"SLURM job {submission.job_id} ({name}) has finished.")
        elif given_up := [node for node in failed if node not in resubmitted]:
            for node in given_up if ending == "failed" else ():  # any other ending is not the nodes' own error
                node.log_error()
            console.print(submission.failure, style="bold red")
        with self._lock:
            self._outcomes |= {node: node in succeeded for node in (*succeeded, *failed) if node not in resubmitted}
            self._submitted.remove(group)
        self._report_outcomes()

    def _choose_resubmitted(
        self, submission: GroupSubmission, group: JobGroup, failed: list[Node], ending: Ending
    ) -> list[Node]:
        """Returns those of the failed nodes that get another try."""
        stages = {self._jobs[node].stage for node in submission.nodes}
        runs = {node: self._jobs[node].wildcards["run"] for node in failed if self._jobs[node].stage == "train"}
        trainings = [node for node, run in runs.items() if self._trainings.should_resubmit(run, ending)]
        others = [node for node in failed if node not in runs]
        if stages & {"trial", "profile"} and ending.startswith("out of"):  # which is what a trial is there to show
            return []
        if "train" in stages and ending == "cancelled":  # an interruption, for the predictions as for the training
            if others:
                console.print(f"{submission.request.name}: cancelled. Resubmitting what is left.", style="yellow")
            return trainings + others
        if others or (trainings and ending == "out of memory"):
            limits = self._limits_of(submission.request.resources.get("slurm_partition"))
            if not self._retries[group].should_resubmit(submission.request, ending, limits):
                return [] if ending == "out of memory" else trainings
        return trainings + others

    def _report_outcomes(self) -> None:
        """Tells Snakemake about the started nodes whose SLURM job is over. It starts those that follow them in turn."""
        with self._lock:
            over = [node for node in self._started if self._group_of[node] not in self._submitted]
            self._started.difference_update(over)
            outcomes = {node: self._outcomes.pop(node, None) for node in over}
            self._postponed.update(node for node in over if outcomes[node] is None)
        for node, succeeded in outcomes.items():  # without our lock, since Snakemake takes its own
            internals.report_job_end(self._scheduler, node, bool(succeeded))
