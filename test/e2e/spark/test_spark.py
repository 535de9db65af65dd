"""monsoon.spark on real executors. The tests lie in the modules below, and are gathered here so
that they share one session, since each JVM is dear."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import spark_cluster
from spark_nets import BODY, UNSOURCED

for part in ("spark_training", "spark_formats", "spark_refusals", "spark_faults"):
    pytest.register_assert_rewrite(part)
    tests = vars(importlib.import_module(part))
    globals().update({name: test for name, test in tests.items() if name.startswith("test_")})

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("spark")]


@pytest.fixture(scope="module")
def session_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("spark")


@pytest.fixture(scope="module")
def session(session_folder):
    with spark_cluster.session(session_folder) as started:
        yield started


@pytest.fixture
def inspector(session_folder):
    return spark_cluster.Inspector(session_folder)


@pytest.fixture
def spark(session, inspector, tmp_path, monkeypatch):
    """Every test also shows that it left nothing running or on disk."""
    monkeypatch.chdir(tmp_path)
    yield session
    inspector.assert_nothing_is_left()
    assert session.sparkContext._jsc.getPersistentRDDs().isEmpty()


@pytest.fixture
def ms():
    return importlib.import_module("monsoon.spark")


@pytest.fixture
def estimator(ms, job):
    """Makes one for training.py's solver."""
    usual = {"solver": "solver.prototxt", "workers": 2, "device": "cpu", "flags": ["--threads=1"]}
    return lambda **params: ms.CaffeEstimator(**{**usual, **params})


@pytest.fixture
def unsourced(job, estimator):
    job.monsoon.write("net.prototxt", UNSOURCED + BODY)
    return estimator(workers=1)


@pytest.fixture
def background(spark):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit
        spark.sparkContext.cancelAllJobs()
