"""Starts a node's ranks through torchrun, with a rendezvous on a port that no other job can have.

An attempt is one launch of a training. All nodes can read its folder.
"""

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
"""Replaces torch's timeouts, so that the watchdog acts first. Unlike torch, it knows which rank is to blame."""


class RendezvousEndpoint(VersionedModel):
    """Tells the other nodes where node 0's TCPStore listens, through a file in the attempt's folder."""

    host: str
    port: int


def launch_ranks(attempt: Attempt, launch_spec: LaunchSpec, node_rank: int, rank_args: list[str]) -> None:
    """Runs rank.py with `rank_args` for each of this node's ranks. Exits the process with status 1 if a rank fails.

    It sets the environment's thread counts, so that the ranks share the node's CPUs evenly.
    """
    parallel = launch_spec.placement.parallel
    server = _start_tcp_store(attempt, parallel.nodes) if node_rank == 0 else None
    while not attempt.rendezvous_path.exists():
        time.sleep(0.2)
        os.listdir(attempt.root)  # refreshes what an NFS client remembers of the folder
    endpoint = RendezvousEndpoint.read(attempt.rendezvous_path)

    cpus = min(launch_spec.placement.cpus, os.cpu_count() or 1)
    threads = str(max(1, cpus // parallel.ranks_per_node))
    os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
    # A variable, since torch 2.11 has no such argument. There, torchrun waits 30 seconds before it kills a rank.
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "2"
    if parallel.nodes == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="shardline-torchrun-") as logs:
        config = LaunchConfig(
            min_nodes=parallel.nodes,
            max_nodes=parallel.nodes,
            nproc_per_node=parallel.ranks_per_node,
            run_id=f"{launch_spec.store.name}-{attempt.number}",
            rdzv_backend="static",
            rdzv_endpoint=f"{endpoint.host}:{endpoint.port}",
            rdzv_configs={"rank": node_rank, "timeout": int(DISTRIBUTED_TIMEOUT.total_seconds())},
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=logs),
            # Not TERM, on which torchrun would kill ranks that are still saving.
            signals_to_handle="SIGINT,SIGHUP,SIGQUIT",
        )
        try:
            elastic_launch(config, sys.executable)("-u", "-m", "workflow_lib.launch.rank", *rank_args)
        except SignalException:
            sys.exit(1)
        except ChildFailedError as error:
            _report_killed_rank(error)
            sys.exit(1)
    del server  # it had to stay alive until the ranks exited


def _start_tcp_store(attempt: Attempt, nodes: int) -> TCPStore:
    """Serves the rendezvous on a port that the system picks. torchrun joins this server instead of starting one."""
    host = "127.0.0.1" if nodes == 1 else socket.gethostname()
    listener = socket.create_server((host if nodes == 1 else "", 0), backlog=socket.SOMAXCONN)
    port, fd = listener.getsockname()[1], listener.detach()
    server = TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=fd)
    RendezvousEndpoint(host=host, port=port).write(attempt.rendezvous_path)
    return server


def _report_killed_rank(error: ChildFailedError) -> None:
    """Sends a failure event if a signal killed the first rank to fail. A rank that raised has reported for itself."""
    rank, failure = min(error.failures.items(), key=lambda entry: (entry[1].timestamp, entry[1].exitcode))
    if failure.exitcode < 0:
        name = signal.Signals(-failure.exitcode).name
        hint = " That is often the out-of-memory killer: raise resources.memory_gb." if name == "SIGKILL" else ""
        events.send("failure", cause="signal", time=time.time(), message=f"Rank {rank} was ended by {name}.{hint}")
