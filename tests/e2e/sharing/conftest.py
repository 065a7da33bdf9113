"""Gives the node its pretend GPUs. Each pool takes one, so these tests run beside each other."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def on_pretend_gpus(pretend_gpus):
    pass
