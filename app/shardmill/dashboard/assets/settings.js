// The token and the theme, which this browser remembers.

import { byId } from "./dom.js";

const TOKEN = "shardmill.token";
const THEME = "shardmill.theme";

function store(name) {
  try {
    return window[name];
  } catch {
    // Storage is blocked, so settings last as long as the page.
    const held = new Map();
    return {
      getItem: (key) => held.get(key) ?? null,
      setItem: (key, value) => held.set(key, value),
      removeItem: (key) => held.delete(key),
    };
  }
}

const tab = store("sessionStorage");
const browser = store("localStorage");

export const token = () => tab.getItem(TOKEN) ?? browser.getItem(TOKEN);

let isNeeded = false;

/** Whether the daemon has tokens, as far as this page knows. */
export const needsToken = () => isNeeded || Boolean(token());

export function noteTokenNeeded() {
  isNeeded = true;
  dispatchEvent(new Event("tokenneeded"));
}

/** Resolves when the user next sets or forgets a token. */
export const tokenChange = () =>
  new Promise((resolve) => addEventListener("tokenchange", resolve, { once: true }));

export function askForToken(reason) {
  byId("token-reason").textContent = reason;
  if (byId("token-dialog").open) return;
  byId("token-text").value = "";
  byId("token-keep").checked = browser.getItem(TOKEN) !== null;
  byId("token-forget").hidden = !token();
  byId("token-dialog").showModal();
}

function setToken(text) {
  tab.removeItem(TOKEN);
  browser.removeItem(TOKEN);
  if (text) (byId("token-keep").checked ? browser : tab).setItem(TOKEN, text);
  byId("token-text").value = "";
  byId("token-dialog").close();
  dispatchEvent(new Event("tokenchange"));
}

export function setUpSettings() {
  byId("token").onclick = () =>
    askForToken(token() ? "A token is set. Enter another to replace it." : "No token is set.");
  byId("token-dialog").onsubmit = (event) => {
    event.preventDefault();
    setToken(byId("token-text").value.trim());
  };
  const otherTabs = new BroadcastChannel(TOKEN);
  function forget() {
    setToken("");
    history.replaceState(null, "");
    location.reload(); // what the token gave access to leaves the screen too
  }
  otherTabs.onmessage = forget;
  byId("token-forget").onclick = () => {
    forget();
    otherTabs.postMessage("forget");
  };
  addEventListener("storage", ({ key, newValue }) => {
    if (key !== TOKEN || !newValue) return;
    byId("token-dialog").close();
    dispatchEvent(new Event("tokenchange"));
  });
  byId("token-close").onclick = () => byId("token-dialog").close();
  byId("theme").value = document.documentElement.dataset.theme ?? "";
  byId("theme").onchange = ({ target }) => {
    document.documentElement.dataset.theme = target.value;
    browser.setItem(THEME, target.value);
  };
}
