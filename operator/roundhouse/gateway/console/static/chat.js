// The chat pane: a conversation with one model, or with two side by side.

import { Answer } from "./answer.js";
import { byId, fromTemplate, setText, showPane } from "./dom.js";
import { resourceConflict } from "./listings.js";
import { Picker } from "./picker.js";

// The id of the input for each numeric request field.
const NUMBER_INPUTS = { temperature: "temperature", max_tokens: "max-tokens" };

export class Chat {
  #store;
  #first;
  #second;
  #turns = [];
  /** The AbortController of the turn that is being answered, or null. */
  #running = null;

  constructor(store) {
    this.#store = store;
    this.#first = new Picker(byId("first"), store);
    this.#second = new Picker(byId("second"), store, this.#first);
    store.watch(() => this.#render());
    autoScroll(byId("transcript"), byId("turns"));

    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    byId("message").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#running?.abort();
    });
    byId("stop").addEventListener("click", () => this.#running?.abort());
    byId("clear").addEventListener("click", () => this.#clear());
    byId("show-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
    byId("compare").addEventListener("change", () => {
      if (this.#second.choice?.id === this.#first.choice?.id) this.#second.chooseOtherThan(this.#first.choice);
      this.#render();
    });
  }

  /** Shows the chat pane with the model `id` chosen, and focuses the message box. */
  open(id = this.#first.choice?.id) {
    this.#first.choose(id);
    showPane("chat");
    byId("message").focus();
  }

  #render() {
    const hasModels = this.#store.choices.length > 0;
    const invitation = "Ask a question. A sleeping model wakes by itself, and each answer shows how fast it came.";
    setText(byId("blank"), hasModels ? invitation : "There is no model to chat with yet.");
    byId("blank").hidden = this.#turns.length > 0;
    byId("second").hidden = !byId("compare").checked;
    const hadFocus = [byId("send"), byId("stop")].find((each) => each === document.activeElement);
    byId("send").disabled = !hasModels;
    byId("send").hidden = Boolean(this.#running);
    byId("stop").hidden = !this.#running;
    if (hadFocus?.hidden) byId(this.#running ? "stop" : "send").focus();
  }

  #clear() {
    this.#running?.abort();
    this.#turns = [];
    byId("turns").replaceChildren();
    this.#render();
  }

  /** Sends the typed message to the chosen models, and shows their answers as a new turn. */
  async #send() {
    const question = byId("message").value;
    if (this.#running || !question.trim() || !this.#first.choice || !settingsAreValid()) return;
    const pickers = byId("compare").checked ? [this.#first, this.#second] : [this.#first];
    const answers = pickers.map((picker) => new Answer(this.#store, picker.choice));
    const requests = new Map(answers.map((answer, side) => [answer, this.#request(question, side)]));
    const view = fromTemplate("turn");
    setText(view.question, question);
    view.answers.append(...answers.map((answer) => answer.root));
    byId("turns").append(view.root);
    byId("message").value = "";
    this.#turns.push({ question, answers });
    const { signal } = (this.#running = new AbortController());
    this.#render();
    view.root.scrollIntoView({ block: "end" });

    const run = (answer) => answer.run(requests.get(answer), signal);
    await this.#store.refresh(); // whether a model is loaded decides if it needs a wake, and which model goes first
    const why = answers.length > 1 && reasonToAskInTurn(answers);
    if (why) {
      setText(view.manner, `In turn: ${why}.`);
      // Asking the loaded model first saves a swap.
      const [first, second] = [...answers].sort((one, other) => other.endpoint.isLoaded - one.endpoint.isLoaded);
      await run(first);
      await this.#store.refresh();
      await run(second);
    } else {
      if (answers.length > 1) setText(view.manner, "Both at once.");
      await Promise.all(answers.map(run));
    }
    setText(byId("spoken"), answers.map((answer) => answer.announcement).join(" "));
    this.#running = null;
    this.#render();
  }

  /**
   * Returns the request for the model on `side` (0 or 1). Its history holds that side's own answers.
   * Chat templates insist that roles alternate, so unanswered turns are left out.
   */
  #request(question, side) {
    const system = byId("system").value.trim();
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const turn of this.#turns) {
      const { text } = turn.answers[side] ?? turn.answers[0];
      if (text) messages.push({ role: "user", content: turn.question }, { role: "assistant", content: text });
    }
    const given = Object.entries(NUMBER_INPUTS).filter(([, id]) => byId(id).value);
    const numbers = Object.fromEntries(given.map(([field, id]) => [field, byId(id).valueAsNumber]));
    return { messages: [...messages, { role: "user", content: question }], ...numbers };
  }
}

/** Returns why two models must be asked one after the other, or "" if they can be asked at once. */
function reasonToAskInTurn([one, other]) {
  const order = byId("order").value;
  if (order === "together") return "";
  return resourceConflict(one.endpoint, other.endpoint) || (order === "turns" ? "as set" : "");
}

function showSettings(isShown) {
  byId("settings").hidden = !isShown;
  byId("show-settings").setAttribute("aria-expanded", isShown);
}

/** Returns whether the settings are valid. If not, the browser points at the wrong field. */
function settingsAreValid() {
  if (!byId("composer").checkValidity()) showSettings(true); // the browser cannot point at a hidden field
  return byId("composer").reportValidity();
}

/** Keeps `frame` scrolled to the end of `content` as that grows, unless the reader has scrolled up. */
function autoScroll(frame, content) {
  let isFollowing = true;
  let lastTop = 0;
  frame.addEventListener("scroll", () => {
    const isAtEnd = frame.scrollHeight - frame.scrollTop - frame.clientHeight < 40;
    isFollowing = isAtEnd || (isFollowing && frame.scrollTop >= lastTop);
    lastTop = frame.scrollTop;
  });
  const observer = new ResizeObserver(() => isFollowing && frame.scrollTo(0, frame.scrollHeight));
  observer.observe(content);
  observer.observe(frame);
}
