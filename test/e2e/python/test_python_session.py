"""The NumPy layer over libmonsoon."""

import ctypes
import gc
import os
import re
import signal
import subprocess
import time

import numpy as np
import pytest
from harness import ROOT
from numpy.testing import assert_allclose, assert_array_equal
from package import assert_nothing_is_left, ps, run_checks, run_job, running, submit

from monsoon import _library  # isort: skip

TASKS = "numpy_tasks.py"


def test_the_declarations_match_the_header(tmp_path):
    """The compiler checks each struct's layout, each enum's values and each function's type."""
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "client" / "monsoon.h").read_text(), flags=re.S)

    def kind(c_type):
        real = c_type in (ctypes.c_float, ctypes.c_double)
        return 0 if c_type is None else -ctypes.sizeof(c_type) if real else ctypes.sizeof(c_type)

    claims = []
    for name, item in vars(_library).items():
        if isinstance(item, type) and issubclass(item, ctypes.Structure):
            struct = "struct monsoon" + re.sub("([A-Z])", r"_\1", name).lower()
            claims.append(f"sizeof({struct}) == {ctypes.sizeof(item)}")
            for field, c_type in item._fields_:
                claims.append(f"offsetof({struct}, {field}) == {getattr(item, field).offset}")
                claims.append(f"KIND((({struct} *)0)->{field}) == {kind(c_type)}")
        elif hasattr(item, "__members__"):
            claims += [f"MONSOON_{each.name} == {each.value}" for each in item]
    for name, (result, *arguments) in _library.FUNCTIONS.items():
        found = re.search(rf"MONSOON_API ([^;(]*)\bmonsoon_{name}\(([^)]*)\)", header)
        given = [re.sub(r"\w+$", "", each) for each in found[2].split(",") if each != "void"]
        assert len(given) == len(arguments), name
        for text, c_type in zip([found[1], *given], [result, *arguments]):
            claims.append(f"KIND(({text})0) == {kind(c_type)}" if c_type else "1")
    assert len(claims) > 300
    source = tmp_path / "claims.c"
    source.write_text(
        '#include "monsoon.h"\n'
        "#define KIND(x) _Generic(x, float: -4, double: -8, default: (int)sizeof(x))\n"
        + "".join(f'_Static_assert({each}, "");\n' for each in claims)
    )
    subprocess.run(["cc", "-fsyntax-only", "-I", ROOT / "client", source], check=True)
    for method, names in ps.session.STATE_NAMES.items():
        assert _library.load()["state_count"](_library.Method[method.upper()]) == len(names)


def test_tables_start_apart_unless_they_are_given_one_seed():
    with ps.Session() as session:
        seeds = {"a": None, "b": None, "c": 0, "d": 0}
        tables = [
            session.table(name, 3, initializer="normal", initial_scale=1, seed=seed)
            for name, seed in seeds.items()
        ]
        session.start()
        ids = np.array([5, 2**63], np.uint64)
        a, b, c, d = (each.pull(ids) for each in tables)
    assert_array_equal(c, d)
    assert len({*a.flat, *b.flat, *c.flat}) == 18
    normal, here = _library.Initializer.NORMAL, np.empty_like(a)
    table = _library.Table(b"a", 3, _library.Method.SGD, 0, normal, 1)
    assert _library.load()["initial_rows"](table, ids.ctypes.data, 2, here.ctypes.data) == 0
    assert_array_equal(here, a)


def test_steps_change_the_arrays_in_place_and_they_outlive_the_session():
    with ps.Session() as session:
        weights = session.tensor("w", [[1, 2], [3, 4]])
        unused = session.tensor("unused", [5], group=1)
        shared = session.tensor("mean", [0], rule="shared")
        session.start("momentum_sgd")
        view = weights.weights
        for _ in range(2):
            weights.gradient[:] = 1
            weights.push()
            shared.push([7])
            session.step(ps.Group(0.5, momentum=0.5), ps.Group(1, l2_decay=1), loss=1, samples=4)
        session.skip()
        assert (unused.weights, shared.weights, session.iteration) == (5, 7, 3)
        state = session.state()
        assert_array_equal(state[0]["momentum_buffer"], np.full((2, 2), 1.5))
        state[0]["momentum_buffer"][:] = 4
        view += 10
        session.store(state, overwrite=True)
        weights.push(np.zeros((2, 2), np.float32))
        session.step(ps.Group(0.5, momentum=0.5), ps.Group(1))
    with pytest.raises(ps.UsageError, match="closed"):
        session.step(ps.Group(1), ps.Group(1))
    del session, weights, unused, shared
    gc.collect()
    assert_array_equal(view, np.array([[1, 2], [3, 4]]) - 1.25 + 10 - 1)


def test_a_table_is_read_exported_and_restored(tmp_path):
    def started():
        session = ps.Session()
        table = session.table("t", 2, method="adam", initializer="uniform", initial_scale=0.1)
        session.start()
        return session, table

    def step(session, table):
        table.push([[5, -1], [5, 2**63]], np.arange(8, dtype=np.float32).reshape(2, 2, 2))
        session.step(ps.Group(0.01))

    session, table = started()
    table.store([9], [[1, 2]])
    first = table.prefetch([5, 2**64 - 1]).wait()
    table.prefetch(np.arange(1000))  # nobody waits for it
    step(session, table)
    assert_allclose(table.pull(np.array([5, -1])), first - 0.01, atol=1e-6)
    next(table.pages())
    ids, values = table.read()
    assert ids.tolist() == [5, 9, 2**63, 2**64 - 1]
    assert_array_equal(values, table.pull(ids))
    assert table.pull([]).shape == (0, 2)
    table.export(tmp_path / "t", with_state=True)
    assert sorted(np.load(tmp_path / "t.ids.npy")) == list(ids)
    _, other = started()
    other.restore(tmp_path / "t")
    assert_array_equal(other.read(with_state=True)[1], table.read(with_state=True)[1])


def test_mistakes_are_named_and_do_no_harm():
    session = ps.Session()
    with pytest.raises(TypeError, match='tensor "w" must be float32, not float64'):
        session.tensor("w", np.zeros(3))
    with pytest.raises(ValueError, match="'adagard', not one of sgd"):
        session.table("t", 2, method="adagard")
    with pytest.raises(ValueError, match="width must be a whole number"):
        session.table("t", -2)
    tensor, table = session.tensor("w", [0, 0, 0]), session.table("t", 2)
    with pytest.raises(ps.UsageError, match="not been started"):
        tensor.push([1, 1, 1])
    session.start()
    with pytest.raises(ValueError, match=r'"w" must have the shape \(3,\), not \(1,\)'):
        tensor.push([1])
    with pytest.raises(TypeError, match="must be 64-bit integers, not float64"):
        table.pull([1.5])
    with pytest.raises(ValueError, match=r'"t" must have the shape \(1, 2\), not \(1, 3\)'):
        table.push([1], [[1, 2, 3]])
    tensor.push([1, 1, 1])
    with pytest.raises(ValueError, match="needs 1 Group"):
        session.step()
    session.step(ps.Group(1))
    assert_array_equal(tensor.weights, -1)
    tensor.push([1, np.nan, 1])
    with pytest.raises(ps.ClusterError, match=r"\bw\b"):
        session.step(ps.Group(1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_embedded_cluster_ends_with_its_script(tmp_path, number):
    script = """
        import os, sys, monsoon
        session = monsoon.Session()
        tensor = session.tensor("w", [0])
        session.start()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        while True:
            tensor.push([1])
            session.step(monsoon.Group(1))
            if session.iteration == 3:
                print("torch" in sys.modules)
    """
    with running(tmp_path, script) as process:
        assert process.stdout.readline() == "False\n"
        os.killpg(process.pid, number)
        assert process.wait() == -number
    assert_nothing_is_left(tmp_path)


def test_training_goes_on_after_ctrl_c_as_in_a_notebook(tmp_path):
    script = """
        import monsoon
        session = monsoon.Session()
        tensors = [session.tensor(f"w{number}", [0]) for number in range(50)]
        session.start()
        def step():
            for tensor in tensors:
                tensor.push([1])
            session.step(monsoon.Group(-1))
        for _ in range(20):
            try:
                print("training")
                while True:
                    step()
            except KeyboardInterrupt:
                before = tensors[-1].weights.item()
                step()
                assert tensors[-1].weights == before + 1
    """
    with running(tmp_path, script) as process:
        for count, _ in enumerate(process.stdout):
            time.sleep(count / 4000)  # to land in different places
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 0, process.stderr.read()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("uneven", "--workers 3 --consistency sync"),
        ("counts_pushes", "--workers 3"),
        ("sparse", "--workers 2 --servers 3 --consistency sync"),
        ("each_ticket_once", "--workers 2 --servers 2 --consistency sync"),
        ("late_joiner", "--workers 2"),
        ("interrupted", "--workers 2 --consistency sync"),
    ],
)
def test_job(monsoon, name, flags):
    run_job(monsoon, flags, TASKS, name)
    assert (monsoon.folder / "killed").exists() == (name == "each_ticket_once")


def test_a_tensor_of_many_chunks_is_saved_and_restored_exactly(tmp_path):
    run_checks(tmp_path, ROOT / "bench" / "python_large_tensor.py", "--gib=0.02")


def test_different_models_fail_the_job_by_name(monsoon):
    log = run_job(monsoon, "--workers 2", TASKS, "different_models", status=1).stderr
    assert re.search(r"counts.*(3.*4|4.*3)", log.splitlines()[-1])
    assert "counts" in (monsoon.folder / "mismatch").read_text()


def test_an_exception_fails_the_job_with_its_cause(monsoon):
    log = run_job(monsoon, "--workers 2 --consistency sync", TASKS, "failing", status=1).stderr
    assert "the labels are missing" in log.splitlines()[-1]


def test_a_task_that_is_always_killed_is_not_run_for_ever(monsoon):
    log = run_job(monsoon, "--workers 1", TASKS, "always_killed", status=1).stderr
    assert "killed 11 times" in log.splitlines()[-1]


def test_a_lost_cluster_raises(cluster):
    cluster.start()
    submit(cluster, "--servers 1", TASKS, "abandoned").advance()
    cluster.scheduler.stop()
    cluster.until((cluster.job.folder / "lost").exists, "the exception")
    assert "scheduler" in (cluster.job.folder / "cause").read_text()


@pytest.mark.parametrize(
    ("name", "flags"),
    [("gathers", ""), ("sums_and_copies", "--consistency sync"), ("adds", "--plain-async")],
)
def test_tasks_exchange_values_beside_their_gradients(monsoon, name, flags):
    run_job(monsoon, f"--workers 3 --servers 2 --replicas 2 {flags}", "numpy_tasks.py", name)


def test_each_tensor_may_have_a_method_of_its_own():
    def train(plan, *methods):
        with ps.Session() as session:
            tensors = [
                session.tensor(f"t{i}", [1, 2], method=each) for i, each in enumerate(methods)
            ]
            session.start(plan)
            for step in range(3):
                for tensor in tensors:
                    tensor.push([step + 1, -1])
                session.step(ps.Group(rate=0.1))
            return [(t.weights.copy(), state) for t, state in zip(tensors, session.state())]

    methods = ["sgd", "momentum_sgd", "adagrad", "full_rmsprop", "adam"]
    np.testing.assert_equal(train("amsgrad", *methods), [train(m, None)[0] for m in methods])
    with pytest.raises(ps.UsageError, match="all the state"):
        train("momentum_sgd", "rmsprop")


def test_figures_of_one_iteration_are_charted_together(monsoon):
    run_job(monsoon, "--workers 1", "numpy_tasks.py", "logs")
    events = max((monsoon.folder / "charts").iterdir()).read_bytes()
    for name, value in (("first", 1), ("second", 2), ("third", 3)):
        assert f"test/{name}".encode() + b"\x15" + np.float32(value).tobytes() in events
