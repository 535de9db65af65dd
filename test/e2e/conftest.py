"""Fixtures for tests that run the monsoon program as a user does."""

import signal

import pytest
from cluster import Cluster
from harness import Monsoon
from training import Job


def pytest_configure():
    """Tests send Ctrl-C, which children would ignore if a shell had put us in the background."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def tmp_path(request, tmp_path_factory):
    """Shorter than pytest's own, since programs make sockets in it, whose paths have a limit."""
    return tmp_path_factory.mktemp(request.node.originalname.removeprefix("test_")[:12])


@pytest.fixture
def monsoon(tmp_path):
    """The program, with an empty working directory."""
    return Monsoon(tmp_path)


@pytest.fixture
def job(monsoon):
    """A small net with its solver and data, ready to train."""
    return Job(monsoon)


@pytest.fixture
def cluster(job):
    """No daemon runs yet. Those that a test starts end with it."""
    with Cluster(job) as made:
        yield made
