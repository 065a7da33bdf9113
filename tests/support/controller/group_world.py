"""A World whose Deployments and StatefulSets make pods, one step at a time."""

import copy
from itertools import count

from roundhouse.api.names import STAMP_LABEL
from roundhouse.api.pods import group_of, is_live, is_ready, is_stopping, label_of, revision_of
from tests.support.controller.world import LOADING, READY, World, container

SPEC = {
    "engine": "llamacpp",
    "model": "pvc://models/m.gguf",
    "accelerator": {},
    "workers": [{"name": "w", "pods": 2}],
}


class GroupWorld(World):
    """Checks at each step that a head starts with all its workers, and keeps them until it has gone."""

    def __init__(self, **spec):
        self._numbers, self.losses, self.cut = count(), [], []
        super().__init__(**SPEC | spec)

    def reconcile(self, after=1):
        super().reconcile(after)
        self.losses += self.plan.losses
        self.cut += [pod["metadata"]["name"] for pod in self.plan.cut_short]
        for pod in [*self.plan.cut_short, *(each for each in self.plan.delete if each["kind"] == "Pod")]:
            self._stop_for_operator(pod)

    def step(self):
        """Old pods go, starting ones get ready, and controllers act on what the operator wrote."""
        for pods in (self.pods, self.workers):
            pods[:] = [pod for pod in pods if not is_stopping(pod)]
        for pod in self.everyone:
            pod["status"] = pod["status"] | READY
        self.reconcile()
        self.control()
        self.reconcile()

    def settle(self):
        for _ in range(30):
            self.step()

    def control(self):
        wanted = {
            f"{each['metadata']['name']}-{ordinal}": each
            for each in self.seen().of_kind("StatefulSet")
            for ordinal in range(each["spec"]["replicas"])
        }
        for pod in self.workers:
            if wanted.pop(pod["metadata"]["name"], None) is None and is_live(pod):
                self._stop_for_operator(pod)
        self.workers += [self._pod(name, owner) for name, owner in wanted.items()]

        heads = {
            group_of(each): each for each in self.seen().of_kind("Deployment") if each["spec"]["replicas"]
        }
        for pod in self.pods:
            owner = heads.pop(group_of(pod), None)
            if not owner or revision_of(owner["spec"]["template"]) != revision_of(pod):
                self.stop(pod)
        for number, owner in heads.items():
            if stamp := label_of(owner, STAMP_LABEL):
                own = [pod for pod in self.workers if group_of(pod) == number and is_live(pod)]
                assert own
                assert all(is_ready(pod) and label_of(pod, STAMP_LABEL) == stamp for pod in own)
            self.pods.append(self._pod(f"head-{number}-{next(self._numbers)}", owner))

    @property
    def everyone(self):
        return [*self.pods, *self.workers]

    def uids(self, group=None):
        return {pod["metadata"]["uid"] for pod in self.everyone if group in (None, group_of(pod))}

    def stop(self, pod):
        pod["metadata"].setdefault("deletionTimestamp", self.now.isoformat())

    def crash(self, pod, code=9):
        ended = {"terminated": {"exitCode": code, "message": "boom"}}
        times = pod["status"]["containerStatuses"][0]["restartCount"]
        pod["status"] = container(state=ended, restartCount=times + 1)

    def _stop_for_operator(self, pod):
        if pod in self.workers and is_ready(pod):
            assert not any(group_of(head) == group_of(pod) for head in self.pods)
        self.stop(pod)

    def _pod(self, name, owner):
        pod = copy.deepcopy(owner["spec"]["template"] | {"kind": "Pod", "status": LOADING})
        uid = str(next(self._numbers))
        pod["metadata"] |= {"name": name, "uid": uid, "creationTimestamp": self.now.isoformat()}
        pod["spec"]["nodeName"] = "node"
        return pod
