"""The controller's pure passes, run against objects in memory."""

import copy
from datetime import UTC, datetime, timedelta

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.endpoint.decide.events import events_of
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.plan import plan
from roundhouse.controller.endpoint.decide.status import status_of
from tests.support.specs.rendering import endpoint

NOW = datetime(2030, 1, 1, tzinfo=UTC)
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


def container(**fields):
    return {
        "containerStatuses": [{"name": "engine", "image": "i", "ready": False, "restartCount": 0} | fields]
    }


LOADING = container(state={"running": {}})
NO_GPU = {
    "conditions": [
        {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable",
            "message": "1 Insufficient nvidia.com/gpu.",
        }
    ]
}


class World:
    """One endpoint, with children that are exactly what was last planned."""

    def __init__(self, values=None, **spec):
        self.config = ClusterConfig.model_validate(values or {})
        self.raw = endpoint(**{"model": "a/b", "accelerator": {"type": "nvidia"}} | spec)
        self.raw["metadata"] |= {"uid": "u", "generation": 1}
        self.children, self.pods, self.news, self.now = {}, [], {}, NOW
        self.demand, self.pool, self.answer, self.fetchers = Demand(), None, None, []
        self.conditions = []  # of the Deployment
        self.workers, self.refused_workers, self.logs = [], {}, {}
        self.reconcile()

    def seen(self):
        return Observed(
            Endpoint.model_validate(self.raw),
            children=list(self.children.values()),
            pods=self.pods,
            news=self.news,
            demand=self.demand,
            pool=self.pool,
            answer=self.answer,
            fetchers=self.fetchers,
            logs=self.logs,
            workers=self.workers,
            refused_workers=self.refused_workers,
        )

    def reconcile(self, after=1):
        self.now += timedelta(seconds=after)
        self.plan = plan(self.seen(), self.config, "home", self.now)
        for item in self.plan.delete:
            self.children.pop((item["kind"], item["metadata"]["name"]), None)
        for item in copy.deepcopy(self.plan.apply):
            if item["kind"] in ("Deployment", "StatefulSet"):
                item["metadata"]["generation"] = 1
                item["status"] = {"observedGeneration": 1, "updatedReplicas": item["spec"]["replicas"]}
                item["status"]["conditions"] = self.conditions
            self.children[item["kind"], item["metadata"]["name"]] = item
        self.deployment = self.seen().deployment
        status = status_of(self.seen(), self.plan, None, self.config, "home", self.now)
        self.events = [(each["type"], each["reason"]) for each in events_of(self.raw, status, [], self.now)]
        self.status = self.raw["status"] = status

    def edit(self, **changes):
        self.raw["spec"] |= changes
        self.raw["metadata"]["generation"] += 1
        self.reconcile()

    def add_pod(self, status):
        pod = copy.deepcopy(self.deployment["spec"]["template"]) | {"kind": "Pod", "status": status}
        pod["metadata"] |= {"name": f"pod-{len(self.pods)}", "creationTimestamp": self.now.isoformat()}
        pod["spec"]["nodeName"] = "node"
        self.pods.append(pod)
        self.reconcile()
        return pod

    @property
    def replicas(self):
        return self.seen().running

    def demands(self, **fields):
        self.demand = Demand(**fields)
        self.reconcile()

    def condition(self, kind):
        return next(each for each in self.status["conditions"] if each["type"] == kind)

    def summary(self):
        true = {each["type"] for each in self.status["conditions"] if each["status"] == "True"}
        return self.status["phase"], self.condition("Ready")["reason"], true - {"Configured"}
