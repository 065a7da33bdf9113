// Shows a card for each pool: the members that hold its devices, those on standby, and those that wait.

import { byId, fromTemplate, keyedList, setText } from "./dom.js";
import { groupByPool } from "./listings.js";
import { counted, joined } from "./format.js";

// For each role in a pool, the text that follows a member's name.
const DETAILS = {
  holding: (each) => joined(each.state, each.accelerator, each.nodes.join(", ")),
  standby: (each) => joined(each.accelerator, each.nodes.join(", ")),
  leaving: () => "finishing its requests",
  waiting: (each) => joined(each.waiting && counted(each.waiting, "request"), each.state === "Waiting" && each.message),
  others: (each) => each.state,
};

export function showPools(store) {
  const show = keyedList(byId("pools"), createCard, updateCard);
  store.watch(() => {
    const pools = groupByPool(store.endpoints);
    byId("pools-section").hidden = !pools.length;
    show(pools);
  });
}

function createCard(pool) {
  const card = { ...fromTemplate("pool"), lists: {} };
  card.root.setAttribute("aria-label", `Pool ${pool.id}`);
  setText(card.name, pool.id);
  for (const role in DETAILS) {
    card.lists[role] = keyedList(
      card[role],
      () => fromTemplate("member"),
      (view, member) => {
        setText(view.name, member.id);
        setText(view.detail, DETAILS[role](member));
      },
    );
  }
  return card;
}

function updateCard(card, pool) {
  for (const role in DETAILS) {
    card.lists[role](pool[role]);
    card[role].closest("div").hidden = !pool[role].length;
  }
}
