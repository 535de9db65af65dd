"""--framework: each task's variables, and real PyTorch and LightGBM jobs."""

import json
import os
import re
import subprocess
import sys

import pytest
from harness import ROOT

EXAMPLES = ROOT / "examples" / "frameworks"

# A role that only serves never ends by itself. The others wait until all have spoken.
SHOW = """
test -e lightGBMlist.txt && export list="$(tr '\\n' , < lightGBMlist.txt)"
env > "$1/.$MONSOON_RANK"
mv "$1/.$MONSOON_RANK" "$1/$MONSOON_RANK"
case " $3 " in *" $MONSOON_ROLE "*) exec sleep 600;; esac
until test "$(ls "$1" | wc -l)" = "$2"; do sleep 0.01; done
"""


def run(cluster, *arguments):
    number = cluster.run("submit", "--workers=2", *arguments).stdout.strip()
    cluster.run("wait", number)
    return number


def variables(cluster, framework, count, *flags, endless=""):
    """Those of each task, by rank."""
    folder = cluster.job.folder / f"{framework}-{count}"
    folder.mkdir()
    command = ["sh", "-c", SHOW, "sh", folder, count, endless]
    run(cluster, f"--framework={framework}", *flags, "--", *command)
    texts = [(folder / str(rank)).read_text() for rank in range(count)]
    return [dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE)) for text in texts]


def column(tasks, name):
    return [task.get(name) for task in tasks]


def test_each_framework_gets_its_roles_and_variables(cluster):
    cluster.start(servers=0, slots=6)

    tasks = variables(cluster, "pytorch", 2)
    for name in ("RANK", "NODE_RANK", "GROUP_RANK"):
        assert column(tasks, name) == ["0", "1"]
    assert column(tasks, "WORLD_SIZE") == ["2", "2"]
    assert column(tasks, "GLOO_SOCKET_IFNAME") == ["lo", "lo"]
    assert column(tasks, "INIT_METHOD") == [f"tcp://127.0.0.1:{tasks[0]['MASTER_PORT']}"] * 2

    roles = ["--role=ps=2", "--role=chief=1", "--role=evaluator=1"]
    tasks = variables(cluster, "tensorflow", 6, *roles, endless="ps worker")
    places = [("worker", 0), ("worker", 1), ("ps", 0), ("ps", 1), ("chief", 0), ("evaluator", 0)]
    members = json.loads(tasks[0]["TF_CLUSTER_DEF"])
    assert {role: len(each) for role, each in members.items()} == {"worker": 2, "ps": 2, "chief": 1}
    assert len({address for each in members.values() for address in each}) == 5
    for task, (role, index) in zip(tasks, places):
        own = {"type": role, "index": index}
        assert json.loads(task["TF_CONFIG"]) == {"cluster": members, "task": own}
        assert (task["TF_ROLE"], task["TF_INDEX"]) == (role, str(index))

    tasks = variables(cluster, "mxnet", 5, "--role=server=2", endless="server scheduler")
    assert column(tasks, "DMLC_ROLE") == ["worker", "worker", "server", "server", "scheduler"]
    assert column(tasks, "DMLC_SERVER_ID") == [None, None, "0", "1", None]
    assert column(tasks, "DMLC_NUM_SERVER") == column(tasks, "DMLC_NUM_WORKER") == ["2"] * 5
    assert column(tasks, "DMLC_PS_ROOT_PORT") == [tasks[4]["DMLC_PS_ROOT_PORT"]] * 5

    tasks = variables(cluster, "lightgbm", 2)
    ports = column(tasks, "LIGHTGBM_LOCAL_LISTEN_PORT")
    assert column(tasks, "LIGHTGBM_MACHINES") == [",".join(f"127.0.0.1:{p}" for p in ports)] * 2
    assert column(tasks, "list") == ["".join(f"127.0.0.1 {port}," for port in ports)] * 2


def test_xgboost_gets_a_tracker_from_the_jobs_own_python(cluster):
    """The "python" here only records how it was started."""
    cluster.start(servers=0, slots=3)
    record = cluster.job.folder / "record"
    script = f"""#!/bin/sh
        echo "$DMLC_ROLE $DMLC_TASK_ID $1 $DMLC_TRACKER_URI:$DMLC_TRACKER_PORT" >> {record}
        until test "$(wc -l < {record})" = 3; do sleep 0.01; done"""
    python = cluster.monsoon.write("python3.99", script)
    python.chmod(0o755)
    run(cluster, "--framework=xgboost", "--", python, "train.py")
    starts, trackers = zip(*(line.rsplit(" ", 1) for line in record.read_text().splitlines()))
    assert sorted(starts) == ["tracker 0 -c", "worker 0 train.py", "worker 1 train.py"]
    assert len(set(trackers)) == 1
    assert re.fullmatch(r"127\.0\.0\.1:\d+", trackers[0])


def has_run_in_isolation(request):
    """These frameworks listen on every interface, so the test runs again where there is only lo."""
    if os.environ.get("MONSOON_TEST_ISOLATED"):
        return False
    script = 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; MONSOON_TEST_ISOLATED=1 exec "$@"'
    namespace = ["unshare", "--user", "--map-root-user", "--net", "sh", "-ec", script, "sh"]
    test = f"{request.path}::{request.node.name}"
    folder = f"--basetemp={request.getfixturevalue('tmp_path') / 'inner'}"
    subprocess.run([*namespace, sys.executable, "-m", "pytest", "-q", folder, test], check=True)
    return True


def run_example(cluster, framework):
    """Returns the log, with the outputs in "fetched"."""
    cluster.start(servers=0, workers=2)
    name = f"train_{framework}.py"
    flags = [f"--framework={framework}", f"--files={EXAMPLES / name}", "--env=OMP_NUM_THREADS=1"]
    number = run(cluster, *flags, "--", os.environ["MONSOON_TEST_PYTHON"], name)
    cluster.run("fetch", number, "--output=fetched")
    return cluster.run("logs", number).stdout


@pytest.mark.slow
def test_pytorch_learns_what_no_task_could_alone(cluster, request):
    if has_run_in_isolation(request):
        return
    log = run_example(cluster, "pytorch")
    weights = json.loads((cluster.job.folder / "fetched/weights.json").read_text())
    assert weights == pytest.approx([1, -2, 3, -4], abs=1e-3)
    assert f"task 1 of 2: {weights}" in log


@pytest.mark.slow
def test_lightgbm_grows_trees_on_both_tasks_rows(cluster, request):
    if has_run_in_isolation(request):
        return
    found = re.findall(r"saw (\d+) rows; accuracy (\S+)", run_example(cluster, "lightgbm"))
    assert [rows for rows, _ in found] == ["2000", "2000"]
    assert all(float(accuracy) > 0.9 for _, accuracy in found)
    assert (cluster.job.folder / "fetched/model.txt").read_text().count("Tree=") == 20
