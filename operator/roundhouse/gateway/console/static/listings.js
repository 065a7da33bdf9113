// Pure functions that derive what the console shows from the gateway's listings.

// An endpoint with one of these reasons names a pool, but is not a member.
const NOT_A_MEMBER_REASONS = ["PoolNotFound", "PoolRefused"];

/** Returns an entry of /roundhouse/v1/models with the fields added that the console derives from it. */
export function parseEndpoint(entry) {
  const placed = entry.pods.filter((pod) => pod.node && !pod.stopping);
  return {
    ...entry,
    id: `${entry.name}@${entry.namespace}`,
    nodes: [...new Set(placed.map((pod) => pod.node))],
    // An endpoint from a routes file has replicas but no pods.
    isLoaded: entry.pods.length ? entry.pods.some((pod) => pod.ready && !pod.stopping) : entry.readyReplicas > 0,
    needsAttention: entry.degraded || entry.state === "Failed",
  };
}

/** Returns the endpoints for a user without a key, who can read only the shorter entries of /v1/models. */
export function openEndpoints(names) {
  const entries = new Map(names.map((each) => [each.endpoint, each]));
  return [...entries.values()].map(({ endpoint, engine, state }) => {
    const [name, namespace] = endpoint.split("@");
    const known = parseEndpoint({ name, namespace, engine, state, task: "generate", pods: [] });
    return { ...known, isLoaded: state === "Ready" };
  });
}

/** Returns the endpoint with `modelName`, by which the key may call it: its full name, an alias, or null. */
export function withModelName(endpoint, names) {
  const usable = names.filter((each) => each.endpoint === endpoint.id && !each.adapter).map((each) => each.id);
  const hasOwnName = usable.includes(endpoint.name) || usable.includes(endpoint.id);
  return { ...endpoint, modelName: hasOwnName ? endpoint.id : (usable[0] ?? null) };
}

/** Returns the models to chat with: each endpoint that generates, and its adapters. `id` is sent as `model`. */
export function chatChoices(endpoints, names) {
  const adapters = names.filter((each) => each.adapter);
  const hasNamespaces = new Set(endpoints.map((each) => each.namespace)).size > 1;
  return endpoints
    .filter((endpoint) => endpoint.task === "generate" && endpoint.modelName)
    .flatMap((endpoint) => {
      const label = hasNamespaces ? endpoint.id : endpoint.name;
      const own = adapters.filter((each) => each.endpoint === endpoint.id);
      return [
        { id: endpoint.modelName, label, endpoint },
        ...own.map((each) => ({ id: each.id, label: `${each.adapter} (adapter of ${label})`, endpoint })),
      ];
    });
}

/** Returns the best of `choices` to replace `current`. It prefers the same weights, then loaded, then healthy. */
export function closestChoice(choices, current) {
  const weights = current?.endpoint.model;
  const score = ({ endpoint }) =>
    4 * Boolean(weights && endpoint.model === weights) + 2 * endpoint.isLoaded + !endpoint.needsAttention;
  return [...choices].sort((one, other) => score(other) - score(one))[0];
}

/** Returns each pool with its members grouped by role. A member that is leaving or on standby may wait too. */
export function groupByPool(endpoints) {
  const members = endpoints.filter((each) => each.pool && !NOT_A_MEMBER_REASONS.includes(each.reason));
  return [...new Set(members.map((each) => each.pool))].sort().map((id) => {
    const own = members.filter((each) => each.pool === id);
    const standby = own.filter((each) => each.pods.some((pod) => pod.engineState === "suspended" && !pod.stopping));
    const holding = own.filter((each) => each.nodes.length && !standby.includes(each));
    const leaving = own.filter((each) => each.pods.some((pod) => pod.node && pod.stopping));
    const waiting = own.filter((each) => each.state === "Waiting" || (each.waiting && !holding.includes(each)));
    const active = new Set([...holding, ...standby, ...leaving, ...waiting]);
    return { id, holding, standby, leaving, waiting, others: own.filter((each) => !active.has(each)) };
  });
}

/** Returns why two endpoints would slow or preempt each other if asked at once, or "" if they would not. */
export function resourceConflict(one, other) {
  if (one.id === other.id) return "they run on the same engine";
  // The profile comes first in "nvidia x2", and last in "4Gi of nvidia".
  const [kind, otherKind] = [one, other].map((each) => each.accelerator?.split(" of ").pop().split(" ")[0]);
  if (one.isLoaded && other.isLoaded) {
    const node = one.nodes.find((each) => other.nodes.includes(each));
    return node && kind === "cpu" && otherKind === "cpu" ? `they share the CPU of ${node}` : "";
  }
  if (one.pool && one.pool === other.pool) return `they share the devices of the pool ${one.pool}`;
  return kind === otherKind ? "waking one may need the other's device" : "";
}

/** Returns the generation speed, or null. The first token only ends the prefill, so it is not counted. */
export function tokensPerSecond(tokens, firstAt, lastAt) {
  return tokens > 1 && lastAt > firstAt ? (tokens - 1) / ((lastAt - firstAt) / 1000) : null;
}
