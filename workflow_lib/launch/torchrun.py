"""Starts a node's ranks through torchrun, meeting the other nodes on a port that no other job can have."""

import os
import signal
import socket
import sys
import tempfile
import time
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from workflow_lib.core.settings import VersionedModel
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt, LaunchSpec

DISTRIBUTED_TIMEOUT = timedelta(days=7)
"""Every library timeout. The watchdog acts first, and unlike them it knows who is to blame."""


class RendezvousEndpoint(VersionedModel):
    host: str
    port: int


def launch_ranks(attempt: Attempt, launch_spec: LaunchSpec, node_rank: int, arguments: list[str]) -> None:
    parallel = launch_spec.placement.parallel
    server = _start_tcp_store(attempt, parallel.nodes) if node_rank == 0 else None
    while not attempt.rendezvous_path.exists():
        time.sleep(0.2)
        os.listdir(attempt.root)  # refreshes what an NFS client remembers of the folder
    meeting = RendezvousEndpoint.read(attempt.rendezvous_path)

    cpus = min(launch_spec.placement.cpus, os.cpu_count() or 1)
    threads = str(max(1, cpus // parallel.ranks_per_node))
    os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
    if parallel.nodes == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="shardline-torchrun-") as logs:
        config = LaunchConfig(
            min_nodes=parallel.nodes,
            max_nodes=parallel.nodes,
            nproc_per_node=parallel.ranks_per_node,
            run_id=f"{launch_spec.store.name}-{attempt.number}",
            rdzv_backend="static",
            rdzv_endpoint=f"{meeting.host}:{meeting.port}",
            rdzv_configs={"rank": node_rank, "timeout": int(DISTRIBUTED_TIMEOUT.total_seconds())},
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=logs),
            # Not TERM, on which torchrun would kill ranks that are still saving.
            signals_to_handle="SIGINT,SIGHUP,SIGQUIT",
            shutdown_timeout=2,
        )
        try:
            elastic_launch(config, sys.executable)("-u", "-m", "workflow_lib.launch.rank", *arguments)
        except SignalException:
            sys.exit(1)
        except ChildFailedError as error:
            _report_killed_rank(error)
            sys.exit(1)
    del server


def _start_tcp_store(attempt: Attempt, nodes: int) -> TCPStore:
    """The system picks the port, and it stays bound: torchrun joins this server instead of starting one."""
    host = "127.0.0.1" if nodes == 1 else socket.gethostname()
    listener = socket.create_server((host if nodes == 1 else "", 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    server = TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    RendezvousEndpoint(host=host, port=port).write(attempt.rendezvous_path)
    return server


def _report_killed_rank(error: ChildFailedError) -> None:
    """A rank that raised has reported for itself. One that was killed could not."""
    rank, failure = min(error.failures.items(), key=lambda entry: (entry[1].timestamp, entry[1].exitcode))
    if failure.exitcode < 0:
        name = signal.Signals(-failure.exitcode).name
        hint = " That is often the out-of-memory killer: raise resources.memory_gb." if name == "SIGKILL" else ""
        events.send("failure", cause="signal", time=time.time(), message=f"Rank {rank} was ended by {name}.{hint}")
