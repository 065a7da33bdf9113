// Shows a card for each endpoint, and carries out the actions of the card's buttons.

import { byId, fromTemplate, keyedList, setText } from "./dom.js";
import { age, counted, duration, joined, secondsSince } from "./format.js";

const VERBS = ["chat", "ping", "load", "unload"];
const PROGRESS_LABELS = { ping: "Pinging…", load: "Loading…", unload: "Unloading…" };
// A browser opens at most six connections to a host, and polls and chats need some of them.
const MAX_RUNNING_ACTIONS = 3;
const OUTCOME_SHOWN_MS = 30_000;
let runningActions = 0;

/** Keeps the list of endpoints current. `chatWith(id)` opens the chat with an endpoint. */
export function showEndpoints(store, chatWith) {
  const show = keyedList(byId("endpoints"), () => createCard(store, chatWith), updateCard);
  const render = () => {
    const words = byId("filter").value.toLowerCase().split(/\s+/);
    const shown = store.endpoints.filter((each) => {
      const text = joined(each.id, each.state, each.reason, each.model, configurationText(each)).toLowerCase();
      return words.every((word) => text.includes(word));
    });
    show(shown);
    setText(byId("tally"), countsText(store.endpoints));
    setText(byId("remark"), listNote(store, shown));
  };
  byId("filter").addEventListener("input", render);
  store.watch(render);
}

/** Returns the heading's counts, such as "2 of 5 loaded · 1 problem". */
function countsText(endpoints) {
  const troubled = endpoints.filter((each) => each.needsAttention).length;
  const loaded = `${endpoints.filter((each) => each.isLoaded).length} of ${endpoints.length} loaded`;
  return joined(endpoints.length && loaded, troubled && counted(troubled, "problem"));
}

/** Returns a note on why the list may be empty or incomplete, or "" if there is nothing to say. */
function listNote(store, shown) {
  if (!store.endpoints.length) return "There is no endpoint that you may use. New ones appear here by themselves.";
  if (!shown.length) return "No endpoint matches the filter.";
  if (store.isGuest) return "These models are open to all. A key also shows their diagnoses and pools.";
  return store.isComplete ? "" : "Not every gateway answered, so the counts of requests may be too low.";
}

/** Returns the line of a card that says how the endpoint is configured. */
function configurationText({ engine, task, accelerator, pool }) {
  return joined(engine, task !== "generate" && task, accelerator, pool && `pool ${pool}`);
}

/** Returns the line of a card that counts the endpoint's replicas and requests, and times its last wake. */
function activityText({ pods, readyReplicas, inFlight, waiting, idleSeconds, isLoaded, lastWake }) {
  return joined(
    (pods.length || readyReplicas) && `${readyReplicas}/${Math.max(pods.length, readyReplicas)} ready`,
    inFlight && `${inFlight} in flight`,
    waiting && `${waiting} waiting`,
    isLoaded && idleSeconds != null && `idle ${age(idleSeconds)}`,
    lastWake && `last wake: ${lastWake.kind.toLowerCase()}, ${duration(lastWake.seconds)}`,
  );
}

function createCard(store, chatWith) {
  const card = fromTemplate("endpoint");
  card.chat.addEventListener("click", () => chatWith(card.endpoint.modelName));
  for (const verb in PROGRESS_LABELS) card[verb].addEventListener("click", () => runAction(store, card, verb));
  return card;
}

function updateCard(card, endpoint) {
  card.endpoint = endpoint;
  card.root.setAttribute("aria-label", endpoint.id);
  setText(card.name, endpoint.name);
  setText(card.namespace, `@${endpoint.namespace}`);
  setText(card.state, endpoint.state);
  card.state.dataset.state = endpoint.state;
  setText(card.model, endpoint.model ?? "");
  setText(card.facts, configurationText(endpoint));
  setText(card.activity, activityText(endpoint));
  card.activity.title = endpoint.pods.map((pod) => [pod.name, pod.node].filter(Boolean).join(" on ")).join("\n");

  card.diagnosis.hidden = !endpoint.reason || (endpoint.reason === "Serving" && !endpoint.needsAttention);
  card.diagnosis.classList.toggle("bad", Boolean(endpoint.needsAttention));
  setText(card.reason, endpoint.reason && endpoint.reason !== endpoint.state ? `${endpoint.reason}: ` : "");
  setText(card.message, endpoint.message ?? "");

  card.chat.hidden = endpoint.task !== "generate" || !endpoint.modelName;
  card.ping.hidden = !endpoint.modelName;
  card.load.hidden = card.unload.hidden = !endpoint.manageable;
  const hasNoEffect = { load: endpoint.isLoaded, unload: ["Sleeping", "Stopped"].includes(endpoint.state) };
  for (const verb of VERBS) {
    card[verb].setAttribute("aria-label", `${card[verb].textContent} ${endpoint.id}`);
    // Not `disabled`, which would drop the keyboard's focus.
    card[verb].setAttribute("aria-disabled", Boolean(hasNoEffect[verb] || (card.isBusy && verb !== "chat")));
  }
}

/** Runs a card's ping, load or unload, and shows its progress and outcome on the card. */
async function runAction(store, card, verb) {
  if (card[verb].getAttribute("aria-disabled") === "true") return;
  const showOutcome = (text, isBad = false) => {
    setText(card.outcome, text);
    card.outcome.classList.toggle("bad", isBad);
    updateCard(card, card.endpoint);
    // An outcome is cleared after a while, because it may no longer be true.
    clearTimeout(card.clearTimer);
    if (!card.isBusy) card.clearTimer = setTimeout(setText, OUTCOME_SHOWN_MS, card.outcome, "");
  };
  if (runningActions >= MAX_RUNNING_ACTIONS) {
    return showOutcome(`${MAX_RUNNING_ACTIONS} actions are under way. Try again when one has ended.`, true);
  }
  runningActions++;
  card.isBusy = true;
  showOutcome(PROGRESS_LABELS[verb]);
  const outcome = await (verb === "ping" ? ping(store, card.endpoint) : loadOrUnload(store, card.endpoint, verb)).then(
    (text) => [text],
    (error) => [error.message, true],
  );
  await store.refresh();
  runningActions--;
  card.isBusy = false;
  showOutcome(...outcome);
}

/** Pings an endpoint without waking it, and returns the outcome as a sentence. */
async function ping(store, lastKnown) {
  await store.refresh(); // otherwise the ping might wake a model that has just gone to sleep
  const endpoint = store.find(lastKnown.id) ?? lastKnown;
  const { isReal, seconds, endpoint: servedBy } = await store.gateway.ping(endpoint);
  if (!endpoint.isLoaded) return "It is not loaded, and a request would be served. The ping did not wake it.";
  const instead = servedBy && servedBy !== endpoint.id ? `, by ${servedBy} in its place` : "";
  return `${isReal ? "Answered" : "Passed its health check"} in ${duration(seconds)}${instead}.`;
}

/** Loads or unloads an endpoint, and returns the outcome as a sentence. */
async function loadOrUnload(store, endpoint, verb) {
  const start = performance.now();
  await store.gateway.loadOrUnload(verb, endpoint.id);
  return verb === "load" ? `Loaded in ${duration(secondsSince(start))}.` : "Unloaded. Running requests still finish.";
}
