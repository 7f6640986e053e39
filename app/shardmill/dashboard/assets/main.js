// Every URL gets the same page; this chooses what fills it.

import { ROOT } from "./api.js";
import { byId } from "./dom.js";
import { setUpSettings } from "./settings.js";

const PAGES = { "": "list", new: "form", docs: "docs", jobs: "job" };

setUpSettings();
for (const link of document.querySelectorAll("header nav a")) {
  if (link.pathname === location.pathname) link.setAttribute("aria-current", "page");
}
const [name, id] = location.pathname.slice(ROOT.pathname.length).split("/");
const { show } = await import(`./${PAGES[name]}.js`);
show(byId("main"), id);
