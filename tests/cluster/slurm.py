"""A real two-node SLURM with fake GPUs, in network, mount and hostname namespaces of its own."""

import os
import subprocess
from contextlib import suppress

import psutil

from tests.support.project import BIN, wait_for

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthType=auth/munge
AuthInfo=cred_expire=10
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool/%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=20
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n1 NodeHostname=n1 NodeAddr=127.0.0.1 Port=16818 CPUs=16 RealMemory=32000 Gres=gpu:fake:2
NodeName=n2 NodeHostname=n2 NodeAddr=127.0.0.1 Port=16819 CPUs=16 RealMemory=32000 Gres=gpu:fake:2
PartitionName=cpu Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=gpu Nodes=n1,n2 PriorityTier=1
PartitionName=cancelling Nodes=n1,n2 PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""
ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStorageEnforce=associations,qos
"""
SLURMDBD_CONF = """\
AuthType=auth/munge
DbdHost=localhost
SlurmUser=root
PidFile={root}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
NAMESPACES = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # without a second address, SLURM cannot resolve even the first
hostname localhost
mount --bind "$0/etc" /etc/slurm
mount -t tmpfs tmpfs /run
mkdir /run/munge
echo
exec cat
"""


class Cluster:
    def __init__(self, root, accounting=False, settings="MinJobAge=3600\n"):
        self._settings = settings
        self.root, self._accounting, self._started = root, accounting, []
        self.env = {
            "PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
        }

    def __enter__(self):
        self._write_files()
        command = ["unshare", "--net", "--mount", "--uts", "bash", "-c", NAMESPACES, self.root]
        holder = subprocess.Popen(command, env=os.environ | self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._started.append(holder)
        self.prefix = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--uts"]
        try:
            assert holder.stdout.readline(), "the namespaces could not be made"
            self._start_daemons()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self._started):
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for member in (*family, process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.communicate()

    def call(self, *command, check=True):
        done = subprocess.run(
            [*self.prefix, *map(str, command)], env=os.environ | self.env, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def jobs(self, comment="", states="all"):
        """Oldest first."""
        fields = {"id": "%i", "state": "%T", "comment": "%k", "partition": "%P", "gres": "%b", "nodes": "%D"}
        fields |= {"account": "%a", "qos": "%q", "limit": "%l", "memory": "%m", "name": "%j", "workdir": "%Z"}
        rows = self.call("squeue", "-h", f"--states={states}", "--sort=i", f"--format={'|'.join(fields.values())}")
        jobs = [dict(zip(fields, row.split("|"), strict=True)) for row in rows.splitlines()]
        return [job for job in jobs if job["comment"].startswith(comment)]

    def cancel_everything(self):
        if live := [job["id"] for job in self.jobs(states="PD,R,S")]:
            self.call("scancel", *live, check=False)
        wait_for(lambda: not self.call("squeue", "-h"), "the queue to empty")

    def _write_files(self):
        for folder in ("etc", "state", "spool/n1", "spool/n2", "cgroup", "database"):
            (self.root / folder).mkdir(parents=True)
        (self.root / "gpu0").symlink_to("/dev/null")
        (self.root / "gpu1").symlink_to("/dev/zero")
        files = {
            "etc/slurm.conf": (SLURM_CONF + self._settings + ACCOUNTING * self._accounting).format(root=self.root),
            "etc/gres.conf": f"Name=gpu Type=fake File={self.root}/gpu[0-1]\n",
            "etc/cgroup.conf": f"CgroupPlugin=cgroup/v1\nCgroupAutomount=no\nCgroupMountpoint={self.root}/cgroup\n",
            "etc/slurmdbd.conf": SLURMDBD_CONF.format(root=self.root),
            "munge.key": os.urandom(64).hex(),
        }
        for name, text in files.items():
            (self.root / name).write_text(text)
            (self.root / name).chmod(0o600)

    def _start_daemons(self):
        files = [f"--{kind}-file={self.root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon("munged", "--foreground", "--origin=127.0.0.1", *files)
        wait_for(lambda: self.call("munge", "-n", check=False), "munge", 30)
        if self._accounting:
            database = [f"--datadir={self.root}/database", "--socket=/run/mariadb.sock", "--bind-address=127.0.0.1"]
            self.call("mariadb-install-db", "--no-defaults", "--user=root", "--force", database[0])
            self._daemon("mariadbd", "--no-defaults", "--user=root", "--skip-grant-tables", *database)
            self._daemon("slurmdbd", "-D")
            wait_for(lambda: "normal" in self.call("sacctmgr", "-n", "list", "qos", check=False), "slurmdbd", 90)
            for addition in ("cluster test", "qos long", "account lab", "user root account=lab qos=normal,long"):
                self.call("sacctmgr", "--immediate", "add", *addition.split())
        self._daemon("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            self._daemon("slurmd", "-D", "-N", node)
        wait_for(
            lambda: self.call("sinfo", "-h", "-p", "cpu", "-t", "idle", "-o", "%D", check=False) == "2",
            "two idle nodes",
            60,
        )

    def _daemon(self, *command):
        with (self.root / f"{command[0]}.log").open("a") as log:
            self._started.append(
                subprocess.Popen([*self.prefix, *command], env=os.environ | self.env, stdout=log, stderr=log)
            )
