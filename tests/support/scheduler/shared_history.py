"""One seeded history of a pool with shares, standby and quotas, with every promise checked on the way.

Among equals nobody may starve. Among teams each has a guarantee, and others press on it with higher
priorities. In a storm anything may happen, and then the weather clears. The checks look at what the pods
really take, and use none of the scheduler's sums.
"""

import json
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from random import Random

from roundhouse.api.quantities import GIB
from roundhouse.scheduler.inputs import PodRequest, Quota, Rules, Sharing
from roundhouse.scheduler.reporting.status import build_status, read_state
from roundhouse.scheduler.schedule import schedule
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import Decision, EngineAction, PoolState
from tests.support.scheduler import shared_cluster
from tests.support.scheduler.history import BrokenPromiseError, pool_of
from tests.support.scheduler.shared_cluster import STEP, Machine, Model, SharedCluster, gibibytes

KINDS = ("equals", "teams", "storm")
_MAX_OUTAGE_STEPS = 2
_NAMESPACES = ("red", "blue", "green")


class SharedHistory:
    def __init__(self, seed):
        self.seed = seed
        self.random = random = Random(seed)
        self.kind = KINDS[seed % len(KINDS)]
        has_sharing = random.random() < 0.85
        is_mixed = self.kind != "teams" and random.random() < 0.3
        machines = [
            Machine(f"n{number}", devices, gibibytes(random, 16, 24) if is_mixed else 24 * GIB)
            for number, devices in enumerate(random.choices((1, 1, 2, 3), k=random.randint(1, 2)))
        ]
        devices = sum(machine.devices for machine in machines)
        capacity = random.randint(1, devices) if random.random() < 0.35 else None
        standby_memory = gibibytes(random, 8, 12, 12, 16, 100) if random.random() < 0.85 else None
        self.rules = Rules(
            random.choice(("LeastRecentlyUsed", "RoundRobin")),
            random.choice((0, 10, 30)),
            capacity,
            sharing=Sharing(None, standby_memory) if has_sharing else None,
            yield_after_idle=20 if self.kind != "equals" and random.random() < 0.3 else None,
            quotas=self._quotas(capacity or devices, has_sharing),
        )
        models = [self._model(number, machines) for number in range(random.randint(4, 7))]
        self.cluster = SharedCluster(random, machines, models, has_sharing)
        self.is_lagging = random.random() < 0.3
        self.decision = Decision(PoolState())
        self.decided_on = None
        self.outage = 0
        self.covered_since = {}
        self.tally = Counter()

    def _quotas(self, devices, has_sharing):
        """Return quotas whose guarantees add up to no more than the pool's devices."""
        random, quotas = self.random, {}
        amounts = (0.25, 0.5, 1, 1, 1.5, 2) if has_sharing else (1, 1, 2)
        for namespace in _NAMESPACES[:2]:
            guaranteed = 0 if self.kind == "equals" else min(devices, random.choice(amounts))
            devices -= guaranteed
            limit = max(guaranteed, random.choice(amounts)) if random.random() < 0.4 else None
            quotas[namespace] = Quota(guaranteed, limit)
        return quotas

    def _model(self, number, machines):
        random, sharing = self.random, self.rules.sharing
        names = [machine.name for machine in machines]
        allowed = frozenset(
            [random.choice(names)] if self.kind != "teams" and random.random() < 0.2 else names
        )
        # The first model is large, so that small ones have somebody to starve.
        if number == 0:
            pod_requests = (PodRequest("head", max(machine.devices for machine in machines), allowed),)
        elif random.random() < 0.08:
            pod_requests = (PodRequest("head", 1, allowed), PodRequest("worker", 1, allowed))
        else:
            share = gibibytes(random, 3, 6, 6, 8, 12, 12, 20) if sharing and random.random() < 0.8 else None
            pod_requests = (PodRequest("head", 1, allowed, share),)
        name = f"m{number}@{random.choice(_NAMESPACES)}"
        model = Model(name, pod_requests, random.choice((0.02, 0.1, 0.3, 1, 1)))
        if len(pod_requests) == 1:
            model.max_replicas = random.choice((1, 1, 2))
            model.can_standby = bool(sharing and sharing.standby_memory) and random.random() < 0.8
        if model.can_standby:
            model.remainder = gibibytes(random, 0, 0.5, 1, 2)
            model.host_memory = gibibytes(random, 0, 5, 8, 8)
            model.keeps_host_memory = random.random() < 0.6
        if self.kind != "equals":
            model.priority = random.choice((0, 1) if model.namespace in self.rules.quotas else (0, 2, 2))
        model.pinned = self.kind == "storm" and random.random() < 0.08
        return model

    @property
    def turn(self):
        """The seconds of one member's turn: a drain, a suspend, a start and a residency, with lag."""
        steps = (
            shared_cluster.MAX_DRAIN_SECONDS,
            shared_cluster.MAX_SUSPEND_SECONDS,
            shared_cluster.PLACEHOLDER_SECONDS,
            shared_cluster.MAX_LOAD_SECONDS,
        )
        return sum(steps) + self.rules.min_residency + (6 if self.is_lagging else 3) * STEP

    @property
    def max_wait(self):
        return len(self.cluster.models) * self.turn

    def run(self):
        for _ in range(60 if self.kind == "storm" else self.max_wait // STEP + 15):
            self._demand()
            if self.kind == "storm" and self.random.random() < 0.25:
                self._disrupt()
            self._step()
        if self.kind == "storm":
            self._clear_up()
        return self

    def _expect(self, holds, promise, detail=None):
        if not holds:
            raise BrokenPromiseError(f"{promise}: seed {self.seed}, {detail}")

    def _demand(self):
        random = self.random
        granted = {holder.member for holder in self.decision.state.holders}
        for model in self.cluster.models.values():
            model.in_flight = 0
            if model.waiting_since is None and model.name not in granted and random.random() < 0.7:
                model.wanted = 0  # a displaced member sleeps until its next request
            if random.random() < model.popularity:
                self.cluster.request(model)
            if model.is_serving() and random.random() < 0.05:
                model.wanted = random.randint(int(bool(model.in_flight)), model.max_replicas)
                model.is_unloaded = not model.wanted
            if self.kind == "storm" and random.random() < 0.03:
                model.waiting_since = None

    def _disrupt(self):
        random, cluster = self.random, self.cluster
        model = random.choice(list(cluster.models.values()))
        pod = random.choice(model.live() or [None])
        kind = random.choice(("pod", "crash", "revision", "unload", "fault", "node", "node", "pool", "pool"))
        if kind == "pod" and pod:
            cluster.stop(pod)
        elif kind == "crash":
            cluster.crash_on_standby()
        elif kind == "revision":
            model.revision += "+"
            for each in model.live():
                if each.is_awake:
                    cluster.stop(each)
        elif kind == "unload":
            model.wanted, model.waiting_since, model.is_unloaded = 0, None, True
        elif kind == "fault" and pod and cluster.has_sharing:
            model.avoided_devices = frozenset(pod.uuids)
            cluster.stop(pod)
        elif kind == "node":
            self._disrupt_node(random.choice(list(cluster.machines.values())))
        elif kind == "pool":
            self._disrupt_pool()

    def _disrupt_node(self, machine):
        random, cluster = self.random, self.cluster
        slot = random.choice([each for each in cluster.placeholders if each[0] == machine.name] or [None])
        kinds = ("close", "check", "withdraw", "outside", "stop placeholder", "remove placeholder")
        kind = random.choice(kinds)
        if kind == "close":
            machine.is_open = not machine.is_open
        elif kind == "check":
            machine.is_checked = not machine.is_checked
        elif kind == "withdraw":
            machine.withdrawn = 0 if machine.withdrawn else random.randint(1, machine.devices)
        elif kind == "outside":
            in_use = {uuid for _, pod in cluster.pods() for uuid in pod.uuids}
            machine.taken_outside = set(
                [each for each in cluster.free_uuids(machine) if each not in in_use][:1]
            )
        elif slot and kind == "stop placeholder":
            cluster.placeholders[slot].is_terminating = True
        elif slot:
            del cluster.placeholders[slot]

    def _disrupt_pool(self):
        random = self.random
        kind = random.choice(("capacity", "quotas", "status"))
        if kind == "capacity":
            self.rules = replace(self.rules, capacity=random.randint(1, 4))
        elif kind == "quotas":
            self.rules = replace(self.rules, quotas=self._quotas(2, self.cluster.has_sharing))
        elif not self.outage:
            self.decision, self.decided_on = Decision(PoolState()), None

    def _step(self):
        if self.outage:
            self.outage -= 1
        else:
            self._schedule()
            if self.random.random() < 0.03:
                self._restart()
            else:
                self._act()
        self.cluster.advance({each.pod for each in self.decision.pods_to_stop})
        self._check_memory()
        if self.kind == "equals":
            self._check_starvation()
        elif self.kind == "teams":
            self._check_guarantees()

    def _schedule(self):
        now, before = self.cluster.now, self.decision
        inputs = self.rules, self.cluster.nodes(), self.cluster.members()
        # As in the controller, the scheduler runs only after a change, or when it asked to.
        if self.decided_on == inputs and now < (before.recheck_at or float("inf")):
            return
        self.decided_on = inputs
        self.decision = decision = schedule(*inputs, before.state, now)
        self._expect(decision.recheck_at != now + 1, "convergence", decision)
        self.tally["evictions"] += len(decision.preemptions)
        self._check_evictions(before.state, decision)
        self._check_lost_devices(decision)
        holders = {holder.member for holder in decision.state.holders}
        for model in self.cluster.models.values():
            if model.wanted and model.name not in holders:
                reason = decision.wait_reasons.get(model.name)
                self._expect(reason and not reason.message.endswith(" "), "explanation", (model, reason))

    def _check_lost_devices(self, decision):
        """On a node that has lost devices, only pinned members stay beyond what is left."""
        seated = {seat.pod for holder in decision.state.holders for seat in holder.seats}
        pods = [pod for model, pod in self.cluster.pods() if pod.name in seated and not model.pinned]
        for machine in self.cluster.machines.values():
            used = {uuid for pod in pods if pod.node == machine.name for uuid in pod.uuids}
            self._expect(len(used) <= machine.devices - machine.withdrawn, "withdrawal", (machine, used))

    def _restart(self):
        """The operator dies with the status written and nothing done."""
        (rules, nodes, members), now, decision = self.decided_on, self.cluster.now, self.decision
        snapshot = PoolSnapshot(rules, nodes, members, decision.state, now)
        status = json.loads(json.dumps(build_status(pool_of(rules), snapshot, decision, None)))
        self._expect(read_state(status) == decision.state, "restart", status)
        again = schedule(rules, nodes[::-1], members[::-1], read_state(status), now)
        self._expect(again == replace(decision, preemptions=()), "idempotence", (decision, again))
        self.decided_on = None
        self.outage = self.random.randint(0, _MAX_OUTAGE_STEPS)
        self.tally["restarts"] += 1

    def _is_done_now(self):
        return not self.is_lagging or self.random.random() < 0.75

    def _act(self):
        cluster, decision = self.cluster, self.decision
        granted = Counter(holder.member for holder in decision.state.holders)
        on_standby = {each.member for each in decision.state.standby}
        for model in cluster.models.values():
            if self._is_done_now():
                model.replicas = granted[model.name] or int(model.name in on_standby)
        for order in decision.pods_to_stop:
            if order.cause and (pod := cluster.pod(order)) and self._is_done_now():
                cluster.stop(pod)
                self.tally[order.cause.reason] += 1
                self.tally["host memory full"] += "standbyMemory" in order.cause.message
                # On a single node, the devices that the pool holds are as good as any others.
                could_move = self.kind == "storm" or len(cluster.machines) > 1
                self._expect(
                    could_move or "capacity" not in order.cause.message, "needless cold start", order
                )
        for order in decision.releases:
            if (pod := cluster.pod(order)) and self._is_done_now():
                cluster.release(pod, order)
                self._check_turn(order, pod, "starts")
        for order in decision.engine_orders:
            if (pod := cluster.pod(order)) and self._is_done_now():
                self._carry_out(order, pod)
        self._hold_devices()

    def _carry_out(self, order, pod):
        if order.action is EngineAction.SUSPEND and pod.state == "draining":
            self._expect(pod.done_at <= self.cluster.now, "drain", order)
        if not self.cluster.carry_out(pod, order.action):
            return
        if order.action in (EngineAction.SUSPEND, EngineAction.RESUME):
            self._check_turn(order, pod, "suspends" if order.action is EngineAction.SUSPEND else "resumes")

    def _hold_devices(self):
        cluster, slots = self.cluster, self.decision.placeholders
        in_use = {uuid for _, pod in cluster.pods() for uuid in pod.uuids}
        for slot, each in cluster.placeholders.items():
            is_reported = each.ready_at <= cluster.now
            self._expect(slot in slots or each.uuid not in in_use or not is_reported, "placeholder", slot)
        if self.kind != "storm":
            self._expect(len(slots) <= (self.rules.capacity or len(slots)), "capacity", slots)
        cluster.hold(slots)

    def _check_turn(self, order, pod, step):
        """Check a start, a suspend or a resume at the moment at which it begins."""
        cluster = self.cluster
        self.tally[step] += 1
        self._expect(len(set(pod.uuids)) == pod.devices, "overcommit", order)
        stopping = {each.pod for each in self.decision.pods_to_stop}
        for _, other in cluster.pods():
            if other is not pod and other.name not in stopping and set(other.uuids) & set(pod.uuids):
                self._expect(not other.is_changing, "one at a time", (pod, other))
        if cluster.has_sharing:
            held = [each for each in cluster.placeholders.values() if each.ready_at <= cluster.now]
            ready = {each.uuid for each in held if not each.is_terminating}
            self._expect(ready >= set(pod.uuids), "placeholder", order)
        # A limit that a storm has lowered binds only the pods that are seated afterwards.
        namespace = cluster.models[order.member].namespace
        if step == "resumes" or self.kind != "storm":
            self._expect(self._devices_awake(namespace) <= self._limit(namespace), "limit", order)

    def _limit(self, namespace):
        limit = self.rules.quotas.get(namespace, Quota()).limit
        return float("inf") if limit is None else limit

    def _fraction(self, pod, machine):
        return Fraction(pod.share, machine.memory) if pod.share else pod.devices

    def _devices_awake(self, namespace):
        return sum(
            self._fraction(pod, self.cluster.machines[pod.node])
            for model, pod in self.cluster.pods()
            if model.namespace == namespace
            and pod.node
            and pod.state != "suspended"
            and self._is_charged(pod)
        )

    def _is_charged(self, pod):
        """A share's fraction is unknown on a node that has lost both its check and the pod's placeholder."""
        held = {each.uuid for each in self.cluster.placeholders.values() if each.ready_at <= self.cluster.now}
        return self.cluster.machines[pod.node].is_checked or held >= set(pod.uuids) or not pod.share

    def _check_memory(self):
        cluster = self.cluster
        on_device, on_host, awake = Counter(), Counter(), {}
        for model, pod in cluster.pods():
            for uuid in pod.uuids:
                on_device[uuid] += model.remainder if pod.state == "suspended" else pod.memory
                if pod.state != "suspended":
                    awake.setdefault(uuid, []).append(pod)
            if pod.state in ("suspending", "suspended", "resuming") or (
                pod.has_slept and model.keeps_host_memory
            ):
                on_host[pod.node] += model.host_memory
        for machine in cluster.machines.values():
            self._expect(
                all(on_device[uuid] <= machine.memory for uuid in machine.uuids), "overcommit", awake
            )
        for pods in awake.values():
            self._expect(len(pods) == 1 or all(pod.share for pod in pods), "overcommit", pods)
            self.tally["shared devices"] += len(pods) > 1
        if on_host:
            self._expect(max(on_host.values()) <= self.rules.sharing.standby_memory, "host memory", on_host)

    def _check_evictions(self, before, decision):
        models = self.cluster.models
        for each in decision.preemptions:
            victim = models[each.victim]
            self._expect(not victim.pinned, "pinned", each)
            if each.preemptor is None:
                self._expect(self.kind == "storm", "needless eviction", each)
                continue
            preemptor = models[each.preemptor]
            self._expect(preemptor.waiting_since is not None, "needless eviction", each)
            idle_for = 0 if victim.in_flight else self.cluster.now - (victim.last_used or 0)
            if self.rules.yield_after_idle is not None and idle_for >= self.rules.yield_after_idle:
                self.tally["yields"] += victim.priority > preemptor.priority
                continue
            if victim.namespace == preemptor.namespace or not self._guarantee(preemptor.namespace):
                self._expect(victim.priority <= preemptor.priority, "priority", each)
            if self.kind == "teams" and not self._guarantee(preemptor.namespace):
                self._check_victim_borrowed(victim, preemptor, [*before.holders, *decision.state.holders])
            self.tally["guarantees called on"] += victim.priority > preemptor.priority

    def _guarantee(self, namespace):
        return self.rules.quotas.get(namespace, Quota()).guaranteed

    def _check_victim_borrowed(self, victim, preemptor, holders):
        """A namespace without a guarantee takes nothing from a namespace that stays within its own."""
        machine = next(iter(self.cluster.machines.values()))
        held = sum(
            self._fraction(seat, machine)
            for holder in holders
            if holder.member.endswith(f"@{victim.namespace}")
            for seat in holder.seats
        )
        is_borrowing = held > self._guarantee(victim.namespace)
        self._expect(is_borrowing or victim.namespace == preemptor.namespace, "guarantee", victim)

    def _fits(self, model, free_devices):
        """Tell whether one replica fits these numbers of free devices by node, and its namespace's limit."""
        request, devices = model.pod_requests[0], sum(each.devices for each in model.pod_requests)
        usable = [
            free_devices[name]
            for name, machine in self.cluster.machines.items()
            if name in request.nodes
            and (request.share or 0) <= machine.memory
            and self._fraction(request, machine) * len(model.pod_requests) <= self._limit(model.namespace)
        ]
        fits_nodes = max(usable, default=0) >= request.devices and sum(usable) >= devices
        return fits_nodes and devices <= (self.rules.capacity or devices)

    def _check_starvation(self):
        cluster = self.cluster
        offered = {name: machine.devices for name, machine in cluster.machines.items()}
        for model in cluster.models.values():
            if cluster.now - (model.waiting_since or cluster.now) > self.max_wait:
                self._expect(not self._fits(model, offered), "starvation", model)

    def _check_guarantees(self):
        """A member whose namespace has enough of its guarantee unused is soon granted devices."""
        cluster = self.cluster
        machine = next(iter(cluster.machines.values()))
        offered = {name: each.devices for name, each in cluster.machines.items()}
        holders = self.decision.state.holders
        held = Counter()
        for holder in holders:
            held[holder.member.partition("@")[2]] += sum(
                self._fraction(each, machine) for each in holder.seats
            )
        for model in cluster.models.values():
            need = sum(self._fraction(request, machine) for request in model.pod_requests)
            is_waiting = model.waiting_since is not None and all(
                each.member != model.name for each in holders
            )
            if is_waiting and held[model.namespace] + need <= self._guarantee(model.namespace):
                waited = cluster.now - self.covered_since.setdefault(model.name, cluster.now)
                self._expect(
                    waited <= self.max_wait / 2 or not self._fits(model, offered), "guarantee", model
                )
            else:
                self.covered_since.pop(model.name, None)

    def _clear_up(self):
        """With every node back and nobody protected any more, whoever fits the pool is served."""
        cluster = self.cluster
        self.rules = replace(self.rules, quotas={})
        for machine in cluster.machines.values():
            machine.is_open, machine.is_checked, machine.taken_outside = True, True, set()
            machine.withdrawn = 0
        for model in cluster.models.values():
            model.in_flight, model.priority, model.pinned = 0, 0, False
        offered = {name: machine.devices for name, machine in cluster.machines.items()}
        for _ in range(2 * self.max_wait // STEP):
            self._step()
            waiting = [model for model in cluster.models.values() if model.waiting_since is not None]
            if not (starving := [model for model in waiting if self._fits(model, offered)]):
                return
        self._expect(False, "starvation", starving)
