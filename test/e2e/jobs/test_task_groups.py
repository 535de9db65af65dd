"""Tasks of several processes, with commands that know nothing of PyTorch."""

import signal
import sys

import package
import pytest
from harness import PROGRAM
from local_runs import Run


def shell(folder, script, *flags, **options):
    return Run(folder, PROGRAM, "run", *flags, "--", "sh", "-c", script, **options)


def test_members_divide_their_tasks_gpus_and_threads(tmp_path):
    script = "echo $MONSOON_RANK $MONSOON_MEMBER/$MONSOON_MEMBERS $RANK/$WORLD_SIZE"
    script += " $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"
    env = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "OMP_NUM_THREADS": "6"}
    with shell(tmp_path, script, "--workers=2", "--processes=2", env=env) as run:
        lines = sorted(run.wait().splitlines())
    assert [each.split()[:3] + each.split()[4:] for each in lines] == [
        [str(task), f"{member}/2", f"{2 * task + member}/4", "3"]
        for task in range(2)
        for member in range(2)
    ]
    assert sorted(each.split()[3] for each in lines) == ["4", "5", "6", "7"]


def test_members_lines_stay_whole(tmp_path):
    script = """printf "begun $MONSOON_MEMBER"; touch $MONSOON_MEMBER
        until [ -e 0 ] && [ -e 1 ]; do sleep 0.01; done
        echo " ended $MONSOON_MEMBER"; printf last"""
    with shell(tmp_path, script, "--processes=2") as run:
        lines = sorted(run.wait().splitlines())
    assert lines == ["begun 0 ended 0", "begun 1 ended 1", "last", "last"]


@pytest.mark.parametrize(
    ("ending", "status"), [("exit 3", 3), ("kill -USR1 $$", 128 + signal.SIGUSR1)]
)
def test_a_task_ends_as_its_first_member_to_fail(tmp_path, ending, status):
    script = f"if [ $MONSOON_MEMBER = 2 ]; then {ending}; fi; exec sleep 1000"
    with shell(tmp_path, script, "--processes=3") as run:
        run.wait(status)


def test_ctrl_c_reaches_every_member(tmp_path):
    script = """trap 'echo saved $MONSOON_MEMBER; exit 0' INT; touch $MONSOON_MEMBER
        while true; do sleep 0.05; done"""
    with shell(tmp_path, script, "--processes=2") as run:
        run.await_file("0")
        run.await_file("1")
        run.process.send_signal(signal.SIGINT)
        assert sorted(run.wait().splitlines()) == ["saved 0", "saved 1"]


def test_only_the_first_member_can_open_a_session(tmp_path):
    script = "import monsoon; monsoon.rank() and monsoon.Session()"
    command = PROGRAM, "run", "--processes=2", "--", sys.executable, "-c", script
    with Run(tmp_path, *command, env={"PYTHONPATH": str(package.SOURCE)}) as run:
        run.wait(1)
        assert "only a task's first process can open a session" in run.err


def test_a_submitted_group_is_run_again_as_one(cluster):
    cluster.start()
    first = cluster.submit_script(
        "echo member $MONSOON_MEMBER of $MONSOON_MEMBERS", "--processes=2"
    )
    first.wait()
    second = cluster.run("resubmit", first.id, "--wait").stdout.strip()
    for log in (first.log(), cluster.run("logs", second).stdout):
        assert "[0] member 0 of 2" in log and "[0] member 1 of 2" in log
    for flags, cause in [
        (["--gpus=8", "--processes=3"], "a --processes that divides it"),
        (["--framework=pytorch", "--processes=2"], "have the command start them"),
    ]:
        assert cause in cluster.run("submit", *flags, "--", "true", status=2).stderr
