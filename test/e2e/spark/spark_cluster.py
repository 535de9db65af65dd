"""A Spark session with executors of their own, on loopback, and ways to look into it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import package
from harness import PROGRAM, wait_until

EXECUTORS = 2
GPUS = ["4", "7"]  # as Spark deals them out; nothing computes on them
# These JVMs are short-lived, so the optimizing compiler would never pay.
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"


def settings(folder):
    finder = folder / "find_gpus"
    finder.write_text(f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': GPUS})}'\n")
    finder.chmod(0o755)
    (folder / "far").mkdir()
    java_options = f"{JAVA_OPTIONS} -Djava.io.tmpdir={folder / 'tmp'}"
    return {
        "spark.master": f"local-cluster[{EXECUTORS},2,512]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "600m",
        "spark.executor.memory": "512m",
        "spark.driver.extraJavaOptions": java_options,
        "spark.executor.extraJavaOptions": java_options,
        "spark.executorEnv.OMP_WAIT_POLICY": "passive",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "FATAL",
        "spark.default.parallelism": "2",
        "spark.sql.shuffle.partitions": "2",
        "spark.locality.wait": "0",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.worker.resource.gpu.amount": str(len(GPUS)),
        "spark.worker.resource.gpu.discoveryScript": str(finder),
        "spark.executor.resource.gpu.amount": str(len(GPUS)),
        "spark.task.resource.gpu.amount": "1",
        # A file system that only Hadoop's library can read, as with HDFS.
        "spark.hadoop.fs.viewfs.mounttable.cluster.link./far": f"file://{folder}/far",
    }


def make_home(folder):
    """Executors keep their files in Spark's home, which is better not the installed package."""
    import pyspark

    home = folder / "home"
    home.mkdir()
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    return home


@contextlib.contextmanager
def session(folder):
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    variables = {
        **package.environment(folder),
        "SPARK_HOME": str(make_home(folder)),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
    }
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("tempfile.tempdir", variables["TMPDIR"]),
    ):
        interrupt = signal.getsignal(signal.SIGINT)
        spark = SparkSession.builder.config(map=settings(folder)).getOrCreate()
        try:
            yield spark
        finally:
            spark.stop()
            gateway = SparkContext._gateway
            gateway.shutdown()
            gateway.proc.stdin.close()
            gateway.proc.wait(60)
            SparkContext._gateway = SparkContext._jvm = None
            signal.signal(signal.SIGINT, interrupt)


def read_process(pid, part):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{part}").read_text(errors="replace").split("\0")
    return [""]


def parent_of(pid):
    return int(read_process(pid, "stat")[0].rpartition(")")[2].split()[1])


class Inspector:
    def __init__(self, folder):
        self.folder = folder

    def _commands(self):
        return {pid: read_process(pid, "cmdline") for pid in package.processes_of(self.folder)}

    def programs(self, command=None):
        """The ids of this session's `monsoon` processes."""
        return [
            pid
            for pid, words in self._commands().items()
            if Path(words[0]).name == "monsoon" and command in (None, *words[1:2])
        ]

    def executors(self):
        """From each one's id in Spark to that of its process."""
        return {
            words[words.index("--executor-id") + 1]: pid
            for pid, words in self._commands().items()
            if "--executor-id" in words
        }

    def executor_of(self, pid):
        executors = self.executors().values()
        while pid > 1 and pid not in executors:
            pid = parent_of(pid)
        return pid if pid > 1 else None

    def ask(self, *words):
        """The JSON of a command to the running job's scheduler, or None if there is none yet."""
        for cluster in self.folder.glob("tmp/monsoon-spark-*/scheduler/cluster.json"):
            command = [PROGRAM, *words, "--json", f"--cluster={cluster}"]
            return json.loads(subprocess.run(command, capture_output=True).stdout or "null")
        return None

    def await_status(self, fitting, condition, job=1):
        def look():
            assert not fitting.done(), fitting.result()
            time.sleep(0.02)  # each look starts a process
            status = self.ask("status", str(job))
            return status and condition(status) and status

        return wait_until(look, "the job to get there", 120)

    def folders(self):
        walk = os.walk(self.folder / "tmp")
        return [Path(top, name) for top, names, _ in walk for name in names if "monsoon-" in name]

    def staged(self):
        """The tasks' LMDBs."""
        return [path for folder in self.folders() for path in folder.glob("data/staged-*")]

    def assert_nothing_is_left(self):
        wait_until(lambda: not self.programs(), "the daemons to end")
        wait_until(lambda: not self.folders(), "their folders to go")
