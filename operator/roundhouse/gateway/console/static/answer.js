// Shows one model's answer to one question: wakes the model, streams the text, and times both.

import { fromTemplate, setText } from "./dom.js";
import { tokensPerSecond } from "./listings.js";
import { duration, secondsSince } from "./format.js";

// A sleeping model is woken by a request of its own, so that the answer's timings are those of a loaded model.
const WAKE_REQUEST = { messages: [{ role: "user", content: "Hi" }], max_tokens: 1 };

export class Answer {
  #store;
  #view = fromTemplate("answer");
  root = this.#view.root;

  constructor(store, choice) {
    this.#store = store;
    this.choice = choice;
    this.root.setAttribute("aria-label", `Answer of ${choice.label}`);
    setText(this.#view.name, choice.label);
    setText(this.#view.engine, choice.endpoint.engine);
    setText(this.#view.progress, "Waiting for its turn");
  }

  get text() {
    return this.#view.text.textContent;
  }

  /** The whole answer as one string, for screen readers. */
  get announcement() {
    return `${this.choice.label}: ${this.text} ${this.#view.ending.textContent}`;
  }

  /** The endpoint as the latest poll described it. */
  get endpoint() {
    return this.#store.find(this.choice.endpoint.id) ?? this.choice.endpoint;
  }

  /** Wakes the model if need be, and streams its answer. A failure is shown in the card, and is not thrown. */
  async run(request, signal) {
    const { progress, ending } = this.#view;
    this.root.setAttribute("aria-busy", true);
    try {
      signal.throwIfAborted();
      if (!this.endpoint.isLoaded) await this.#wake(signal);
      await this.#stream(request, signal);
    } catch (error) {
      setText(ending, signal.aborted ? "Stopped." : error.message);
      ending.classList.toggle("bad", !signal.aborted);
    }
    setText(progress, "");
    this.root.setAttribute("aria-busy", false);
  }

  /** Sends a one-token request, and shows the start's progress until that request ends. */
  async #wake(signal) {
    const start = performance.now();
    const awake = new AbortController();
    this.#store.watch(() => {
      const { state, reason, message } = this.endpoint;
      const step = state !== "Sleeping" && reason !== "Standby" && reason ? ` · ${reason}: ${message}` : "";
      setText(this.#view.progress, `Waking for ${Math.round(secondsSince(start))} s${step}`);
    }, awake.signal);
    try {
      const { endpoint, chunks } = await this.#store.gateway.chat({ ...WAKE_REQUEST, model: this.choice.id }, signal);
      while (!(await chunks.next()).done);
      if (endpoint === this.endpoint.id) this.#showMetric("wake", duration(secondsSince(start)));
    } finally {
      awake.abort();
    }
  }

  /** Sends the chat request, appends the text as it arrives, and shows the timings. */
  async #stream(request, signal) {
    const view = this.#view;
    const [text, reasoning] = [view.text, view.reasoning].map((each) => each.appendChild(new Text()));
    let firstAt = null;
    let lastAt = null;
    let textEvents = 0;
    let tokens = null;
    let finishReason = null;
    setText(view.progress, "Waiting for the first token");
    const start = performance.now();
    const { endpoint, chunks } = await this.#store.gateway.chat({ ...request, model: this.choice.id }, signal);
    // A weight or a fallback may have sent the request to another endpoint.
    if (endpoint && endpoint !== this.endpoint.id) setText(view.engine, `answered by ${endpoint}`);
    try {
      for await (const chunk of chunks) {
        const choice = chunk.choices?.[0];
        const newReasoning = choice?.delta?.reasoning_content ?? choice?.delta?.reasoning;
        const newText = choice?.delta?.content;
        tokens = chunk.usage?.completion_tokens ?? tokens;
        finishReason = choice?.finish_reason ?? finishReason;
        if (!newText && !newReasoning) continue;
        lastAt = performance.now();
        if (!textEvents++) {
          firstAt = lastAt;
          setText(view.progress, "");
          this.#showMetric("first", duration((firstAt - start) / 1000));
        }
        text.appendData(newText ?? "");
        reasoning.appendData(newReasoning ?? "");
        if (newReasoning) view.thinking.hidden = false;
      }
      if (finishReason === "length") setText(view.ending, "Cut off at the token limit.");
      else if (!textEvents) setText(view.ending, "The model answered with no text.");
    } finally {
      // The engine's count comes last, so the tokens of a stopped answer are estimated from its events.
      const [count, mark] = tokens ? [tokens, ""] : [textEvents, "≈ "];
      const speed = tokensPerSecond(count, firstAt, lastAt);
      if (speed) this.#showMetric("speed", mark + speed.toFixed(1));
      if (count) this.#showMetric("tokens", mark + count);
    }
  }

  /** Fills in and reveals one of the numbers under the answer. */
  #showMetric(name, text) {
    setText(this.#view[name], text);
    this.#view[name].parentElement.hidden = false;
  }
}
