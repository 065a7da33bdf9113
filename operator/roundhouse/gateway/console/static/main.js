// The entry point: asks for an API key, and starts the console with that key.

import { Chat } from "./chat.js";
import { byId, setText, showPane } from "./dom.js";
import { showEndpoints } from "./endpoints.js";
import { Gateway } from "./gateway.js";
import { Store } from "./store.js";
import { showPools } from "./pools.js";

const THEMES = ["auto", "light", "dark"];
const RETRY_MS = 2000;
const keysRequired = document.body.dataset.keysRequired === "true";
const storedKey = storageItem("sessionStorage", "roundhouse-key");
const storedTheme = storageItem("localStorage", "roundhouse-theme");
let isSigningIn = false;

/** Returns `get` and `set` for one item of web storage. If the browser refuses storage, nothing is kept. */
function storageItem(storage, name) {
  const attempt = (use) => {
    try {
      return use(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    get: () => attempt((each) => each.getItem(name)),
    set: (value) => attempt((each) => (value ? each.setItem(name, value) : each.removeItem(name))),
  };
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  setText(byId("theme"), `Theme: ${theme}`);
  storedTheme.set(theme === "auto" ? null : theme);
}

/** Shows the sign-in form, with the reason why the last key was refused. */
function askForKey(reason = "") {
  byId("gate").hidden = false;
  setText(byId("refusal"), reason);
  byId("key").focus();
  byId("key").select();
}

/** Starts the console if the gateway accepts `key` (null for none). Otherwise asks for another key, or retries. */
async function signIn(key) {
  if (isSigningIn) return;
  isSigningIn = true;
  const store = new Store(new Gateway(key), keysRequired && !key);
  try {
    await store.read();
  } catch (error) {
    isSigningIn = false;
    if (error.status === 401) storedKey.set(null);
    const isAsking = error.status === 401 || !byId("gate").hidden;
    setText(byId("trouble"), isAsking ? "" : `${error.message} Trying again.`);
    return isAsking ? askForKey(error.message) : setTimeout(signIn, RETRY_MS, key);
  }
  storedKey.set(key);
  start(store);
}

/** Replaces the sign-in form with the console, and begins to poll. */
function start(store) {
  byId("gate").remove();
  byId("console").hidden = byId("skip").hidden = false;
  byId("sign-out").hidden = !keysRequired;
  setText(byId("sign-out"), store.isGuest ? "Sign in" : "Sign out");

  const chat = new Chat(store);
  showEndpoints(store, (id) => chat.open(id));
  showPools(store);
  byId("skip").addEventListener("click", () => chat.open());
  store.watch(() => {
    setText(byId("key-name"), store.keyName ? `Key: ${store.keyName}` : "");
    setText(byId("trouble"), "");
  });
  store.addEventListener("failure", ({ detail: error }) => {
    // Reloading clears what a revoked key could see, and the sign-in form then says why the key was refused.
    if (error.status === 401) location.reload();
    else setText(byId("trouble"), `${error.message} What you see may be out of date. Trying again.`);
  });
  store.pollForever();
}

byId("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});
byId("sign-out").addEventListener("click", () => {
  storedKey.set(null);
  location.reload();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (/^[ -~]+$/.test(key)) signIn(key);
  else askForKey("A key is one line of ASCII. Check what was pasted.");
});
byId("keyless")?.addEventListener("click", () => signIn(null));
for (const button of document.querySelectorAll("[data-show]")) {
  button.addEventListener("click", () => showPane(button.dataset.show));
}

setTheme(THEMES.find((each) => each === storedTheme.get()) ?? "auto");
if (!keysRequired) signIn(null);
else if (storedKey.get()) signIn(storedKey.get());
else askForKey();
