// Holds the endpoints that the key may see, and polls the gateway for them while the tab is visible.

import { chatChoices, parseEndpoint, openEndpoints, withModelName } from "./listings.js";

const POLL_MS = 1500;

/** Dispatches the event `change` after each successful poll, and `failure` after each failed poll. */
export class Store extends EventTarget {
  endpoints = [];
  choices = [];
  keyName = null;
  /** Whether every gateway contributed to the counts of requests. */
  isComplete = true;
  #latestStarted = 0;
  #latestApplied = 0;

  /** `isGuest` says that the gateway requires keys and the user has none, so only open models are listed. */
  constructor(gateway, isGuest) {
    super();
    this.gateway = gateway;
    this.isGuest = isGuest;
  }

  find = (id) => this.endpoints.find((each) => each.id === id);

  /** Fetches the listings once. Throws if that fails. */
  async read() {
    const number = ++this.#latestStarted;
    const [overview, names] = await Promise.all([this.isGuest ? null : this.gateway.overview(), this.gateway.names()]);
    if (number < this.#latestApplied) return; // a later poll has already finished
    this.#latestApplied = number;
    const endpoints = overview ? overview.data.map(parseEndpoint) : openEndpoints(names);
    this.endpoints = endpoints.map((each) => withModelName(each, names));
    this.choices = chatChoices(this.endpoints, names);
    this.keyName = overview?.key;
    this.isComplete = overview?.complete ?? true;
    this.dispatchEvent(new Event("change"));
  }

  /** Like `read`, but reports a failure as an event. */
  refresh = () => this.read().catch((error) => this.dispatchEvent(new CustomEvent("failure", { detail: error })));

  /** Calls `listener` now and after each change, until `signal` is aborted. */
  watch(listener, signal) {
    this.addEventListener("change", listener, { signal });
    listener();
  }

  /** Polls for ever, but not while the tab is hidden. */
  async pollForever() {
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      if (!document.hidden) await this.refresh();
    }
  }
}
