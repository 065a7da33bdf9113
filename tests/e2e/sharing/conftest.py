"""Gives the node its pretend GPUs. Each pool takes one, so these tests run beside each other."""

import pytest

from hack import pretend_devices
from hack.cache import exclusive
from hack.paths import STATE


@pytest.fixture(scope="session", autouse=True)
def pretend_gpus(roundhouse):
    with exclusive("pretend-devices", STATE):  # each worker comes here
        pretend_devices.install()
