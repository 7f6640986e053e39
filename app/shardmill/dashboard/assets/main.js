// Every URL gets the same page; this chooses what fills it.

import { ROOT } from "./api.js";
import { byId, el } from "./dom.js";
import { setUpSettings } from "./settings.js";

setUpSettings();
for (const link of document.querySelectorAll("header nav a")) {
  if (link.pathname === location.pathname) link.setAttribute("aria-current", "page");
}
const path = location.pathname.slice(ROOT.pathname.length);
const id = path.match(/^jobs\/([^/]+)$/)?.[1];
const name = id
  ? "job"
  : new Map(Object.entries({ "": "list", new: "form", docs: "docs" })).get(path);
const page = name && (await import(`./${name}.js`));
byId("main").replaceChildren(); // until now it says that the page has not loaded
if (page) page.show(byId("main"), id);
else {
  const back = el("a", { href: ROOT }, "Show all jobs");
  byId("main").append(el("p", { class: "card empty" }, "There is no such page. ", back));
}
