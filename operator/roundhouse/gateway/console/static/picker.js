// A pair of drop-down lists for a model and its engine. Changing either list updates the other.

import { partsOf } from "./dom.js";
import { closestChoice } from "./listings.js";

export class Picker {
  #view;
  #store;
  /** The options that the lists hold, serialized for comparison. */
  #listed = "";
  /** The chosen model. It is undefined while there is no model to chat with. */
  choice;

  /** `other` is a picker whose choice this one avoids. */
  constructor(root, store, other) {
    this.#view = partsOf(root);
    this.#store = store;
    const { model, engine } = this.#view;
    model.addEventListener("change", () => this.choose(model.value));
    engine.addEventListener("change", () => {
      const choices = store.choices.filter((each) => each.endpoint.engine === engine.value);
      this.choose(closestChoice(choices, this.choice).id);
    });
    store.watch(() => {
      this.#updateOptions();
      if (store.choices.some((each) => each.id === this.choice?.id)) this.choose(this.choice.id);
      else this.chooseOtherThan(other?.choice);
    });
  }

  choose(id) {
    this.choice = this.#store.choices.find((each) => each.id === id);
    select(this.#view.model, this.choice?.id);
    select(this.#view.engine, this.choice?.endpoint.engine);
  }

  /** Chooses the model that is most like `taken`, but `taken` itself only if there is no other. */
  chooseOtherThan(taken) {
    const others = this.#store.choices.filter((each) => each.id !== taken?.id);
    this.choose((closestChoice(others, taken) ?? taken)?.id);
  }

  /** Rebuilds the lists' options, but only if they have changed, because rebuilding closes an open list. */
  #updateOptions() {
    const { choices } = this.#store;
    const listed = JSON.stringify(choices.map((each) => [each.id, each.label, each.endpoint.engine]));
    if (listed === this.#listed) return;
    this.#listed = listed;
    const engines = [...new Set(choices.map((each) => each.endpoint.engine))].sort();
    const groups = engines.map((engine) => {
      const group = Object.assign(document.createElement("optgroup"), { label: engine });
      const own = choices.filter((each) => each.endpoint.engine === engine);
      group.append(...own.map((each) => new Option(each.label, each.id)));
      return group;
    });
    this.#view.model.replaceChildren(...groups);
    this.#view.engine.replaceChildren(...engines.map((engine) => new Option(engine, engine)));
  }
}

function select(list, value = "") {
  if (list.value !== value) list.value = value;
}
