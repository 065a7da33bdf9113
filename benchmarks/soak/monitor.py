"""Watches the node during a run, without the API server: it samples memory and keeps containers' logs."""

import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.soak.records import MemorySample, Target
from hack import cluster
from hack.settings import NAMESPACE

_INTERVAL_SECONDS = 2
_COMPONENT = re.compile(r"^ *(\d+) +(\d+) +\S+ \S*/roundhouse (gateway|operator) ", re.MULTILINE)
# The kubelet deletes the logs of old containers, and a hard link keeps them. A link is named
# POD_CONTAINER_RESTARTS_INODE, because a log that is rotated goes on in a new file of the same name.
_LINK_LOGS = r"""
mkdir -p "$0" && cd /var/log/pods || exit
find "$1"_* "$2"_roundhouse-gateway-* -name '*.log' -printf '%i %p\n' |
    while IFS=' _/.' read -r inode namespace pod uid container restarts _; do
        link=$0/${pod}_${container}_${restarts}_$inode
        [ -e "$link" ] || ln "${namespace}_${pod}_$uid/$container/$restarts.log" "$link" || true
    done
"""


class Monitor:
    def __init__(self, namespace: str) -> None:
        self.memory: list[MemorySample] = []
        self._namespace = namespace
        self._folder = f"/var/log/{namespace}"

    @contextmanager
    def running(self) -> Iterator[None]:
        """Watch the node in a thread. The kept logs are deleted at the end of the block."""
        stop = threading.Event()
        try:
            with ThreadPoolExecutor(1) as thread:
                watching = thread.submit(self._watch, stop)
                try:
                    yield
                finally:
                    stop.set()
            watching.result()
        finally:
            cluster.run_inside("rm", "--recursive", "--force", self._folder)

    def logs(self, pod_prefix: str, container: str) -> dict[str, str]:
        """Return the log of each run of a container, in the node's format, by POD_CONTAINER_RESTARTS."""
        self._link_logs()
        pattern = f"{pod_prefix}*_{container}_*"
        listing = cluster.run_inside("find", self._folder, "-name", pattern, "-printf", "%T@ %f\\n")
        logs: dict[str, str] = {}
        for _, link in sorted(map(str.split, listing.splitlines())):
            run = link.rpartition("_")[0]
            logs[run] = logs.get(run, "") + cluster.run_inside("cat", f"{self._folder}/{link}")
        return logs

    def _watch(self, stop: threading.Event) -> None:
        while not stop.is_set():
            listing, now = cluster.run_inside("ps", "-eww", "-o", "pid=,rss=,args="), time.time()
            self.memory += [
                MemorySample(target=Target(name), pid=int(pid), at=now, megabytes=int(kibibytes) * 1024 / 1e6)
                for pid, kibibytes, name in _COMPONENT.findall(listing)
            ]
            self._link_logs()
            stop.wait(_INTERVAL_SECONDS)

    def _link_logs(self) -> None:
        cluster.run_inside("sh", "-c", _LINK_LOGS, self._folder, self._namespace, NAMESPACE)
