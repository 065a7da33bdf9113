"""Reads the pools that endpoints name, and the Events about a member."""

import time
from collections.abc import Iterable

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.objects import KubeEvent
from roundhouse.cli.client.endpoint import StoredEndpoint
from roundhouse.cli.commands.doctor.findings import Check, Finding, unknown
from roundhouse.cli.commands.doctor.gather.reader import ClusterReader
from roundhouse.cli.commands.doctor.judge.pools import judge_evictions, judge_pool
from roundhouse.kube.kinds import EVENT, POOL


async def check_pools(reader: ClusterReader, endpoints: Iterable[StoredEndpoint]) -> list[Finding]:
    """Judge each pool that one of the endpoints names. A missing pool is left to the endpoint's own check."""
    findings = []
    for name in sorted({endpoint.pool_name for endpoint in endpoints if endpoint.pool_name}):
        try:
            if pool := await reader.get(POOL, None, name):
                findings.append(judge_pool(pool))
        except RoundhouseError as error:
            findings.append(unknown(Check.POOL, f"{name}: {error}"))
    return findings


async def check_evictions(reader: ClusterReader, endpoint: StoredEndpoint) -> list[Finding]:
    """Judge a member's recent evictions. They are read from Events, which its own team may list."""
    if not endpoint.pool_name:
        return []
    selector = f"involvedObject.uid={endpoint.uid}"
    try:
        items = await reader.list_objects(EVENT, endpoint.namespace, fieldSelector=selector)
    except RoundhouseError as error:
        return [unknown(Check.POOL, f"evictions: {error}")]
    events = [KubeEvent.parse(item) for item in items]
    return judge_evictions(endpoint.full_name, endpoint.spec, events, time.time())
