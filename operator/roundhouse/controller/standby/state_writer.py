"""Writes a pod's engine state, on condition that the pod is still as the operator last saw it."""

import asyncio
from collections.abc import Collection, Mapping

from roundhouse.api.names import ENGINE_STATE_LABEL
from roundhouse.api.objects import Pod
from roundhouse.api.standby import EngineState
from roundhouse.controller.apply import Writer
from roundhouse.controller.standby.progress import crash_on_standby
from roundhouse.engines.standby import StandbyError
from roundhouse.kube.client import ApiError
from roundhouse.kube.informer import Informer

_RETRY_SECONDS = (0.005, 0.02, 0.1, 0.25, 0.5, 1, 2, 4, 8)


class PodChangedError(Exception):
    """The pod has gone, has crashed or is in another state, so the pool must decide again."""


class StateWriter:
    """Changes the engine states of the pods in the informer `pods`."""

    def __init__(self, writer: Writer, pods: Informer) -> None:
        self._writer = writer
        self._pods = pods

    def current(self, pod: Pod) -> Pod | None:
        """Return the latest known version of the pod, or None if it has gone, ended or is terminating."""
        raw = self._pods.get(pod.namespace, pod.name)
        latest = Pod.parse(raw) if raw else None
        return latest if latest and latest.uid == pod.uid and latest.is_live else None

    async def write(
        self,
        pod: Pod,
        state: EngineState,
        *,
        after: Collection[EngineState],
        annotations: Mapping[str, str] | None = None,
    ) -> None:
        """Label the pod with the engine state `state`, and add these annotations.

        `after` lists the states that the pod may come from. A pod that is already in `state` is written too,
        because a successful write proves that the informer is up to date.

        Raises PodChangedError if the pod is in any other state, has crashed or has gone. Raises a
        StandbyError if the write keeps failing.
        """
        patch = {"labels": {ENGINE_STATE_LABEL: str(state)}, "annotations": dict(annotations or {})}
        refusal = None
        for pause in _RETRY_SECONDS:
            latest = self.current(pod)
            if latest is None or latest.engine_state not in (state, *after) or crash_on_standby(latest):
                raise PodChangedError
            version = {"resourceVersion": latest.raw["metadata"]["resourceVersion"]}
            try:
                if await self._writer.patch_pod(latest.raw, {"metadata": patch | version}):
                    return
                raise PodChangedError
            except ApiError as error:
                refusal = error  # After a conflict, the informer is about to get the newer version.
            await asyncio.sleep(pause)
        raise StandbyError(f"the operator could not label the pod as {state}: {refusal}")
