// The filters of the list of jobs. They are kept in the URL.

import { describeApi, requestSchemas, url } from "./api.js";
import { chip, el } from "./dom.js";
import { STATES } from "./status.js";

// Links gather parameters of their own as they are passed around, and the API refuses those.
const isOurs = ([name]) => ["state", "kind", "label", "source", "parent", "cursor"].includes(name);

export const query = () =>
  new URLSearchParams([...new URLSearchParams(location.search)].filter(isOurs));

const listUrl = (parameters) => url(`?${new URLSearchParams(parameters)}`);

function textInput(name, title, placeholder, value) {
  const typing = { spellcheck: "false", autocapitalize: "off" };
  return el("input", { type: "text", name, "aria-label": title, placeholder, value, ...typing });
}

const labelInput = (value) => textInput("label", "Label", "Label: name=value", value);

export function filters(refresh) {
  const asked = query();
  const chosen = asked.getAll("state").flatMap((states) => states.split(","));
  const kinds = el("select", { name: "kind", "aria-label": "Kind" }, new Option("All kinds", ""));
  describeApi().then((api) => {
    for (const kind of requestSchemas(api).keys()) {
      kinds.append(new Option(kind, kind, false, kind === query().get("kind")));
    }
  });
  const texts = el(
    "div",
    { class: "searches" },
    textInput("source", "Source", "Source, or a folder above it", asked.get("source")),
    textInput("parent", "Parent", "Parent's id", asked.get("parent")),
    [...asked.getAll("label"), ""].map(labelInput),
  );
  const states = el(
    "div",
    { class: "chips", role: "group", "aria-label": "State" },
    STATES.map((state) => chip("checkbox", "state", state, chosen.includes(state))),
  );
  const form = el("form", { class: "filters", autocomplete: "off" }, states, kinds, texts);
  form.onsubmit = (event) => event.preventDefault();
  form.onchange = () => {
    const entries = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
    const given = entries.filter(([, value]) => value);
    history.replaceState(null, "", given.length ? listUrl(given) : url(""));
    if (texts.lastChild.value) texts.append(labelInput(""));
    refresh();
  };
  return form;
}

/** Each leads to the jobs that have it. */
export const labelLinks = (labels) =>
  Object.entries(labels)
    .map((pair) => pair.join("="))
    .map((label) => el("a", { class: "label", href: listUrl({ label }), title: label }, label));
