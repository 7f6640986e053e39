// Says what a finger, the pointer or the arrow keys point at in a picture. Touch has no tooltips.

import { el, update } from "./dom.js";

// By the picture's name, since a running job's pictures are drawn anew at each poll.
const chosen = new Map();

/** `texts` describe the picture's parts, and `partAt` gives the index of an event's part. */
export function readout(name, picture, texts, partAt) {
  const text = () => texts[chosen.get(name)] ?? "Point at it, or touch it, for figures.";
  function choose({ currentTarget }, index) {
    if (!(index in texts)) return;
    chosen.set(name, index);
    update(currentTarget.querySelector(".readout"), text());
  }
  const point = (event) => choose(event, partAt(event));
  function step(event) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) choose(event, (chosen.get(name) ?? -by) + by);
  }
  const handlers = { onpointerdown: point, onpointermove: point, onkeydown: step };
  return el(
    "div",
    { class: "pointable", tabindex: 0, role: "group", "aria-label": name, ...handlers },
    picture,
    el("p", { class: "readout muted" }, text()),
  );
}
