"""Makes the changes to members' pods that a pool's stored decision calls for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from roundhouse.api.names import FullName
from roundhouse.api.objects import Pod
from roundhouse.controller.apply import Writer
from roundhouse.controller.pool.device_accounts import HeldDevice
from roundhouse.controller.pool.free_memory import FreeMemory
from roundhouse.controller.pool.refusals import describe_refusal
from roundhouse.controller.pool.scheduler_input import MemberInput, name_in_seat
from roundhouse.controller.standby.progress import short_grace_seconds
from roundhouse.controller.standby.runner import PodOrder, StandbyRunner
from roundhouse.kube.client import ApiError
from roundhouse.scheduler.state import Decision, Release, StopCause
from roundhouse.workloads.pod.binding import Binding
from roundhouse.workloads.scheduling_gate import is_gated, ungate_patch

_DELETION_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_LOW_DELETION_COST = "-1000"


@dataclass
class Outcome:
    """What became of the changes to one pool's pods."""

    deletions: list[tuple[str, StopCause]] = field(default_factory=list)
    """For each pod that was deleted for a cause, its member's full name and that cause."""
    refusals: dict[str, str] = field(default_factory=dict)
    """The API server's refusals, by the member's full name.

    They are not raised, because a policy in one namespace must not stall the members in other namespaces.
    """


class PodChanges:
    """Releases, stops, suspends and resumes pods. It waits for the API server, and for nothing else."""

    def __init__(self, writer: Writer, standby: StandbyRunner, free_memory: FreeMemory) -> None:
        self._writer = writer
        self._standby = standby
        self._free_memory = free_memory

    async def carry_out(
        self,
        pool: str,
        decision: Decision,
        members: Sequence[MemberInput],
        devices: Mapping[str, HeldDevice],
    ) -> Outcome:
        """Start the decision's engine orders, lift the gates of pods that may start, and stop the others.

        `devices` are the devices that a pool with sharing holds, by their UUIDs.
        """
        self._standby.follow(pool, _pod_orders(pool, decision, members, devices))
        releases = {(each.member, each.pod): each for each in decision.releases}
        causes = {(each.member, each.pod): each.cause for each in decision.pods_to_stop}
        pods = {
            (member.full_name, name_in_seat(pod)): (member, pod) for member in members for pod in member.pods
        }
        self._free_memory.keep_only(pool, devices, {pods[key][1].uid for key in releases})
        outcome = Outcome()
        for key, (member, pod) in pods.items():
            try:
                if cause := causes.get(key):
                    if await self._delete(pod):
                        outcome.deletions.append((member.full_name, cause))
                elif key in causes:
                    await self._prepare_to_stop(pod, is_only_pod=len(member.pods) == 1)
                elif key in releases and is_gated(pod.raw):
                    await self._release(pod, releases[key], devices)
            except ApiError as error:
                action = f"change pod {name_in_seat(pod)}"
                outcome.refusals[member.full_name] = describe_refusal(action, error)
        return outcome

    async def _release(self, pod: Pod, release: Release, devices: Mapping[str, HeldDevice]) -> None:
        """Lift the pod's gate. A pod on shared devices is bound to them, once they are found to have room."""
        binding = None
        if release.device_ids:
            own_devices = [devices[uuid] for uuid in release.device_ids]
            if not self._free_memory.may_start(pod, own_devices, release.share):
                return
            binding = Binding(release.device_ids, release.device_memory, release.share)
        await self._writer.patch_pod(pod.raw, ungate_patch(pod.raw, release.node, binding))

    async def _delete(self, pod: Pod) -> bool:
        """Delete the pod, and return whether this call did so. A drained pod is killed within seconds."""
        grace_seconds = short_grace_seconds(pod, self._standby.progress_of(pod))
        # A pod that has just been put back in service must not lose its grace period.
        return await self._writer.delete(pod.raw, grace_seconds, if_unchanged=grace_seconds is not None)

    async def _prepare_to_stop(self, pod: Pod, is_only_pod: bool) -> None:
        """Make Kubernetes choose this pod when its member scales down, by lowering its deletion cost.

        A member's only pod needs no such hint. A pod that has lost its gate but has no node yet is deleted
        instead, because it could start only on the devices that it is no longer granted.
        """
        if not pod.node_name and not is_gated(pod.raw):
            await self._writer.delete(pod.raw)
        elif not is_only_pod and pod.annotations.get(_DELETION_COST_ANNOTATION) != _LOW_DELETION_COST:
            annotations = {_DELETION_COST_ANNOTATION: _LOW_DELETION_COST}
            await self._writer.patch_pod(pod.raw, {"metadata": {"annotations": annotations}})


def _pod_orders(
    pool: str, decision: Decision, members: Sequence[MemberInput], devices: Mapping[str, HeldDevice]
) -> list[PodOrder]:
    """Return the decision's engine orders, each with its pod, the pod's devices and its member's demand."""
    actions = {(order.member, order.pod): order.action for order in decision.engine_orders}
    return [
        PodOrder(
            action=action,
            pool=pool,
            endpoint=FullName(member.name, member.namespace),
            pod=pod,
            devices=[devices[uuid] for uuid in pod.device_ids],
            waiting_since=member.demand.waiting_since,
        )
        for member in members
        for pod in member.pods
        if (action := actions.get((member.full_name, pod.name)))
    ]
