// Messages above the page.

import { byId, el, update } from "./dom.js";

let lastHeard = null;

/** Say that the daemon is away, and why; with null, that it has answered. */
export function showAway(reason) {
  if (!reason) lastHeard = new Date();
  const isBack = !reason && document.body.classList.contains("stale");
  if (isBack) dispatchEvent(new Event("daemonback"));
  document.body.classList.toggle("stale", Boolean(reason));
  const age = lastHeard ? ` This page is as of ${lastHeard.toLocaleTimeString()}.` : "";
  update(
    byId("away"),
    reason && el("p", { class: "notice warning" }, el("b", {}, reason), `${age} Trying again.`),
  );
}

/** Show why the daemon refused something, until it is dismissed; with null, dismiss it. */
export function showRefusal(text) {
  const dismiss = el("button", { type: "button", onclick: () => showRefusal(null) }, "Dismiss");
  update(
    byId("refusal"),
    text && el("p", { class: "notice error" }, el("span", {}, text), dismiss),
  );
}

/** For screen readers. */
export const announce = (text) => update(byId("announcer"), text);
