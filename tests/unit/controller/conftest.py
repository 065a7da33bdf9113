import pytest

from tests.support.controller.memory_cluster import memory_cluster


@pytest.fixture
def cluster():
    with memory_cluster() as running:
        yield running
