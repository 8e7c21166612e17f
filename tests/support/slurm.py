"""A real Slurm of several nodes, in namespaces of its own: it has no route out, and all of it dies together."""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support import ROOT, lines, wait_until

PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "strace"]
NODES = {"n1": "10.77.0.1", "n2": "10.77.0.2"}
GPUS = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random"]  # Slurm deals out any device files as GPUs.

_DAEMONS = ("slurm", "munge", "strace")
_CONFIG = """
ClusterName=test
SlurmctldHost=control(10.77.0.100)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES
PartitionName=unforgiving Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=10
"""

_BOOT = """
set -e
hostname control
mount --bind hosts /etc/hosts
mount --bind /dev/null /etc/resolv.conf
ip link set lo up
for address in 10.77.0.100 {addresses}; do ip address add $address/32 dev lo; done
munged --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \
  --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld -D &
for node in {nodes}; do
  strace -f --seccomp-bpf -qq -yy -e connect -e signal=none -o $node.trace slurmd -D -N $node &
done
touch booted
wait
"""


def missing():
    """What keeps this machine from running Slurm, if anything."""
    if os.geteuid():
        return "root"
    return ", ".join(name for name in PROGRAMS if not shutil.which(name))


class Slurm:
    def __init__(self, folder, environment, init):
        self.folder, self.environment, self._init = folder, environment, init
        self.home, self.scratch = folder / "home", folder / "t"

    def run(self, *words, **settings):
        """Runs a command on the login node, in the cluster's folder."""
        inside = "nsenter", f"--target={self._init.pid}", "--net", "--uts", "--mount", "--pid", f"--wd={self.folder}"
        command, environment = [*inside, *map(str, words)], self.environment | settings
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    def call(self, *words, check=True, **settings):
        done = self.run(*words, **settings)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def submit(self, options, *words, **settings):
        """Submits the shipped script, scaled down to these nodes."""
        small = ["--cpus-per-task=1", "--mem=1G", f"--chdir={self.folder}", "--parsable"]
        return self.call("sbatch", *small, *options, ROOT / "deploy/slurm.sbatch", *words, **settings).strip()

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job)))

    def log(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def processes(self):
        """The command lines of all that runs here, but Slurm's own daemons."""
        found = []
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE and not process.name().startswith(_DAEMONS):
                    found.append(" ".join(process.cmdline()).strip())
        return found

    def copy_of(self, job):
        """The process of the copy that a job of `submit --slurm` runs."""
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "tilewright._queued" in process.cmdline():
                    environment = process.environ()
                    if f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}" == job:
                        return process
        return None

    def connections(self):
        """Every call by which a job or its node tried to connect to an IP address."""
        return [line for node in NODES for line in lines(self.folder / f"{node}.trace") if "AF_INET" in line]


@contextlib.contextmanager
def cluster():
    with tempfile.TemporaryDirectory(prefix="sl-", dir="/tmp") as name:
        folder = Path(name)
        _configure(folder)
        environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "t"),
            "XDG_STATE_HOME": str(folder / "submissions"),
            "PYTHONFAULTHANDLER": "1",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }
        boot = _BOOT.format(addresses=" ".join(NODES.values()), nodes=" ".join(NODES))
        command = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", boot]
        with (
            open(folder / "boot.log", "w") as log,
            subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as outer,
        ):
            try:
                wait_until(lambda: (folder / "booted").exists() or outer.poll() is not None)
                assert outer.poll() is None, (folder / "boot.log").read_text()
                slurm = Slurm(folder, environment, psutil.Process(outer.pid).children()[0])
                wait_until(lambda: slurm.call("sinfo", "-h", "-o", "%t", check=False).split() == ["idle"], 60)
                yield slurm
            finally:
                everything = psutil.Process(outer.pid).children(recursive=True) if outer.poll() is None else []
                outer.kill()
                psutil.wait_procs(everything, timeout=1)


def _configure(folder):
    for name in ("home", "t", "state", *(f"spool-{node}" for node in NODES)):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)
    hosts = {"localhost": "127.0.0.1", "control": "10.77.0.100", **NODES}
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
    (folder / "gres.conf").write_text("".join(f"Name=gpu File={device}\n" for device in GPUS))
    nodes = (
        f"NodeName={name} Port={7000 + i} CPUs=8 RealMemory=64000 Gres=gpu:{len(GPUS)}\n"
        for i, name in enumerate(NODES)
    )
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder) + "".join(nodes))
