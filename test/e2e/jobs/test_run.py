"""`monsoon run`, with commands that know nothing of the library."""

import json
import signal
import sys

import pytest
from harness import PROGRAM
from local_runs import Run


def shell(folder, script, *flags, **options):
    return Run(folder, PROGRAM, "run", *flags, "--", "sh", "-c", script, **options)


def test_tasks_have_the_callers_folder_environment_and_arguments(tmp_path):
    script = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:], {**os.environ}]))"
    words = ["--help", "a b", "", "$HOME", "--"]
    command = [PROGRAM, "run", "--workers=2", "--", sys.executable, "-c", script, *words]
    with Run(tmp_path, *command, env={"MY_SECRET_KEY": "x y", "OMP_NUM_THREADS": "7"}) as run:
        tasks = list(map(json.loads, run.wait().splitlines()))
    assert sorted(task[2]["MONSOON_RANK"] for task in tasks) == ["0", "1"]
    for folder, arguments, variables in tasks:
        assert (folder, arguments) == (str(tmp_path), words)
        expected = {"MONSOON_WORKERS": "2", "MY_SECRET_KEY": "x y", "OMP_NUM_THREADS": "7"}
        assert (expected | {"TMPDIR": str(run.temporary)}).items() <= variables.items()
        assert not any("STAGE" in name for name in variables)


def test_lines_stay_whole_and_on_their_stream(tmp_path):
    script = """printf "begun $MONSOON_RANK"; touch $MONSOON_RANK
        until [ -e 0 ] && [ -e 1 ]; do sleep 0.01; done
        echo " ended $MONSOON_RANK"; echo grumble >&2; printf last"""
    with shell(tmp_path, script, "--workers=2") as run:
        lines = sorted(run.wait().splitlines())
    assert lines == ["begun 0 ended 0", "begun 1 ended 1", "last", "last"]
    assert run.err.count("grumble\n") == 2


def test_the_first_task_reads_the_input(tmp_path):
    (tmp_path / "in").write_text("some text\n")
    script = 'sed "s/^/$MONSOON_RANK /"'
    with (
        (tmp_path / "in").open() as text,
        shell(tmp_path, script, "--workers=2", stdin=text) as run,
    ):
        assert run.wait() == "0 some text\n"


def test_a_failure_is_passed_on_and_ends_the_others(tmp_path):
    with shell(tmp_path, '[ "$MONSOON_RANK" = 0 ] || exit 7; sleep 600', "--workers=2") as run:
        run.wait(7)
        assert "task 1" in run.err.splitlines()[-1]
        assert run.processes() == []


def test_ctrl_c_lets_the_tasks_tidy_up(tmp_path):
    script = 'trap "echo tidied; exit 0" INT; touch ready; while :; do sleep 0.01; done'
    with shell(tmp_path, script) as run:
        run.await_file("ready")
        run.process.send_signal(signal.SIGINT)
        assert run.wait() == "tidied\n"


def test_ctrl_c_again_kills_tasks_that_ignore_it(tmp_path):
    with shell(tmp_path, 'trap "" INT TERM; touch ready; sleep 600') as run:
        run.await_file("ready")
        run.until(
            lambda: run.process.send_signal(signal.SIGINT) or run.process.poll(), "it to give up"
        )
        run.wait(130)
        assert run.processes() == []


@pytest.mark.parametrize(("number", "status"), [(2, 130), (15, 143), (9, -9)])
def test_nothing_outlives_it(tmp_path, number, status):
    # With exec, because dash loses a Ctrl-C that comes while it starts a child.
    script = "setsid sleep 600 & touch $MONSOON_RANK; exec sleep 600"
    with shell(tmp_path, script, "--workers=2") as run:
        run.await_file("0")
        run.await_file("1")
        run.process.send_signal(number)
        run.wait(status)


def test_mistakes_are_named(monsoon):
    monsoon.write("train.py", "")
    assert "give a command" in monsoon.fails("run", "--workers=2", status=2)
    assert "put -- before" in monsoon.fails("run", "python", "train.py", status=2)
    assert "two --servers" in monsoon.fails(
        "run", "--replicas=2", "--servers=1", "--", "true", status=2
    )
    assert "command not found" in monsoon.fails("run", "--", "no-such-program")
    assert "name its interpreter" in monsoon.fails("run", "--", "train.py")


@pytest.mark.parametrize(
    ("gpus", "lines"), [("", ["0 2 0 2 0", "1 2 1 2 0"]), ("4,5", ["0 2 0 1 0", "1 2 0 1 1"])]
)
def test_tasks_get_torchruns_variables_and_with_gpus_are_nodes(tmp_path, gpus, lines):
    script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK"
    with shell(tmp_path, script, "--workers=2", env={"CUDA_VISIBLE_DEVICES": gpus}) as run:
        assert sorted(run.wait().splitlines()) == lines
