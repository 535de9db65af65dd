"""A real Slurm of two nodes, each with two made-up GPUs. Debian's, installed or only unpacked."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from harness import BUILD, wait_until
from network import PATH

NODES = ("near", "far")

# A requeued job waits for cred_expire.
CONFIGURATION = """ClusterName=test
SlurmctldHost=near
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
MailProg=/bin/true
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
GresTypes=gpu
NodeName=near,far CPUs=4 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, network, folder):
        slurmd = shutil.which("slurmd-wlm", path=PATH)
        assert slurmd, "needs Slurm and MUNGE; see scripts/test"
        usr = Path(slurmd).resolve().parents[1]
        (plugins,) = usr.glob("lib/*/slurm-wlm")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, plugins=plugins))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for name, device in (("gpu0", "/dev/null"), ("gpu1", "/dev/zero")):
            (folder / name).symlink_to(device)
        # They tell what they are by these names.
        for name in ("slurmctld", "slurmd", "slurmstepd"):
            (folder / name).symlink_to(usr / "sbin" / f"{name}-wlm")
        self.folder = folder
        self.environment = {
            **{name: value for name, value in os.environ.items() if "SLURM" not in name},
            "PATH": f"{BUILD}:{folder}:{PATH}",
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": str(plugins),
        }
        self.nodes = {name: network.add_host(name) for name in NODES}
        for name, host in self.nodes.items():
            network.name(name, host.address)
        self.daemons = []
        self.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        self._start("near", "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists, "MUNGE", 120)
        self._start("near", "slurmctld", "-D", "-c")
        for name in NODES:
            self._start(name, "slurmd", "-D", "-N", name, "-d", folder / "slurmstepd")
        self.until(self.is_idle, "the nodes")

    def _start(self, node, *words):
        with (self.folder / f"{words[0]}-{node}.log").open("w") as log:
            command = self.nodes[node].command(*words)
            self.daemons.append(
                subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
            )

    @staticmethod
    def until(condition, what):
        return wait_until(condition, what, 180, pause=0.2)

    def start(self, *words, **streams):
        command = self.nodes["near"].command(*words, folder=self.folder)
        return subprocess.Popen(command, env=self.environment, text=True, **streams)

    def run(self, *words, status=0):
        """With `status` None, any will do."""
        process = self.start(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        printed, log = process.communicate(timeout=300)
        assert status in (None, process.returncode), (process.returncode, log)
        return subprocess.CompletedProcess(words, process.returncode, printed, log)

    def is_idle(self):
        return self.run("sinfo", "-h", "-o%T", "-plow", status=None).stdout.split() == ["idle"]

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number).stdout))

    def processes(self):
        """The command lines of monsoon's, by their ids."""
        return {
            pid: words
            for host in self.nodes.values()
            for pid, words in host.processes().items()
            if words and Path(words[0]).name == "monsoon"
        }

    def ranks(self):
        """The id of each one's first process."""
        found = {}
        for pid, words in self.processes().items():
            variables = Path(f"/proc/{pid}/environ").read_text()
            if "SLURM_STEP_ID=" in variables and words[1] == "slurm" and "--lead" not in words[2]:
                found[int(re.search(r"SLURM_PROCID=(\d+)", variables)[1])] = pid
        return found
