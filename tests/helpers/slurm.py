"""A real one-node Slurm on loopback, with plain process tracking and sixteen GPUs that are only a count."""

import contextlib
import getpass
import os
import subprocess
import tempfile
from pathlib import Path

from tests.helpers.tools import (
    TOOLS,
    debian_libraries,
    debian_program,
    eventually,
    free_port,
    sh,
    write_program,
)

# Stand-ins for pyxis and enroot, which no package source here has. They note their arguments; srun then runs the rest
# with a python3 of ours. What they refuse is what pyxis_slurmstepd.c and enroot's docker.sh refuse.
ENROOT = """#!/bin/sh
echo "enroot $*" >> "$CONTAINER_CALLS"
[ "$1 $2" = "import --output" ] && [ ! -e "$3" ] && [ -z "$NO_SUCH_IMAGE" ] || { echo "[ERROR] 404 Not Found"; exit 1; }
echo "$4" > "$3"
"""
SRUN_WITH_PYXIS = """#!/bin/sh
[ "$1" = --help ] && { echo "      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"; exit; }
case "$2" in --container-image=*) ;; *) exec "$REAL_SRUN" "$@" ;; esac
[ -f "${2#*=}" ] || { echo "pyxis: no such file"; exit 1; }
echo "srun $2" >> "$CONTAINER_CALLS"
while [ "${1#--}" != "$1" ]; do shift; done
PATH="$IN_IMAGE:$PATH" HOME="$IN_IMAGE" exec "$REAL_SRUN" --ntasks=1 "$@"
"""


class Slurm:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        settings = f"export SLURM_CONF={folder}/slurm.conf LD_LIBRARY_PATH={debian_libraries()}"
        self.bin.mkdir()
        for name in ("munged", "slurmctld", "slurmd", "slurmstepd"):  # they act by their name, which Debian changes
            (self.bin / name).symlink_to(debian_program(name))
        for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
            write_program(self.bin / name, f'#!/bin/sh\n{settings}\nexec {debian_program(name)} "$@"\n')

    def __call__(self, program, *arguments):
        return sh(self.bin / program, *arguments)

    def jobs(self, states="PENDING,RUNNING"):
        return self("squeue", "--noheader", "--format=%i", f"--states={states}").split()


def _configuration(folder):
    user = getpass.getuser()
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={folder}/munge.socket",
        "ProctrackType": "proctrack/pgid",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "DefMemPerCPU": 100,
        "GresTypes": "gpu",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "MailProg": "/bin/true",
        "KillWait": 2,
        "ReturnToService": 2,
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [f"PluginDir={plugins}" for plugins in TOOLS.glob("debian/usr/lib/*/slurm-wlm")]
    lines += ["NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000 Gres=gpu:16"]
    lines += [
        "PartitionName=usual Nodes=ALL Default=YES PriorityTier=1",
        "PartitionName=urgent Nodes=ALL PriorityTier=2",
    ]
    return "\n".join(lines) + "\n"


@contextlib.contextmanager
def real_slurm():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, contextlib.ExitStack() as stack:
        folder = Path(name)  # a short path: sockets allow about 100 bytes
        for part in ("state", "spool", "gpus"):
            (folder / part).mkdir()
        for number in range(16):
            (folder / f"gpus/{number}").symlink_to(os.devnull)
        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpus/[0-15]\n")
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        slurm = Slurm(folder)
        env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "LD_LIBRARY_PATH": debian_libraries()}

        def start(program, *arguments):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            daemon = subprocess.Popen([slurm.bin / program, *arguments], env=env, stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        places = {"key-file": "key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start("munged", "--foreground", "--force", *(f"--{option}={folder / file}" for option, file in places.items()))
        eventually((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node1", "-d", slurm.bin / "slurmstepd")
        eventually(lambda: "idle" in subprocess.run([slurm.bin / "sinfo"], capture_output=True, text=True).stdout)
        try:
            yield slurm
        finally:  # a job's own daemon would outlive the others
            slurm("scancel", "--me")
            eventually(lambda: not slurm.jobs("PENDING,RUNNING,COMPLETING"))
