// DOM helpers. Text reaches the page only through textContent and text nodes, so it is never parsed as markup.

export const byId = (id) => document.getElementById(id);

/** Returns a view: an object with the element as `root`, and each descendant under its `data-part`. */
export function partsOf(root) {
  const parts = [...root.querySelectorAll("[data-part]")].map((each) => [each.dataset.part, each]);
  return { root, ...Object.fromEntries(parts) };
}

/** Returns the view of a new copy of the template `NAME-template`. */
export const fromTemplate = (name) => partsOf(byId(`${name}-template`).content.firstElementChild.cloneNode(true));

/** Sets text only if it differs, so that a poll neither clears a selection nor makes a screen reader repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Returns a function that makes `list` show the given items, in order.
 * `create(item)` makes a view, and `update(view, item)` fills it in. An item with the same `id` as before keeps
 * its element, and so keeps the focus.
 */
export function keyedList(list, create, update) {
  const views = new Map();
  return (items) => {
    const ids = new Set(items.map((item) => item.id));
    for (const [id, view] of views) {
      if (ids.has(id)) continue;
      view.root.remove();
      views.delete(id);
    }
    let next = list.firstElementChild;
    for (const item of items) {
      if (!views.has(item.id)) views.set(item.id, create(item));
      const view = views.get(item.id);
      update(view, item);
      if (view.root === next) next = next.nextElementSibling;
      else list.insertBefore(view.root, next);
    }
  };
}

/** Switches to the pane "state" or "chat". A phone shows only one of the two at a time. */
export function showPane(name) {
  document.body.dataset.pane = name;
  for (const button of document.querySelectorAll("[data-show]")) {
    button.setAttribute("aria-pressed", button.dataset.show === name);
  }
}
