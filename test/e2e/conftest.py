"""Fixtures for tests that run the monsoon program as a user does."""

import pytest
from harness import Monsoon


@pytest.fixture
def monsoon(tmp_path):
    """The program, with an empty working directory."""
    return Monsoon(tmp_path)
