// The form for a new job. Its fields come from the daemon's OpenAPI document.

import { call, describeApi, persist, requestSchemas, url } from "./api.js";
import { codeBlock, curlCommand } from "./curl.js";
import { card, el, prose, update } from "./dom.js";
import { Field, withoutDefaults } from "./fields.js";
import { stringify } from "./json.js";
import { showRefusal } from "./notices.js";

// These and the required fields are in view; the others are folded away.
const COMMON = new Set(
  "format dp converted tensors tokenizer append_eod shuffle metrics overwrite".split(" "),
);

const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

class JobForm {
  constructor(kind, schema, values) {
    Object.assign(this, { kind, schema, fields: new Map(), sent: {} });
    const [first, common, others] = [[], [], []];
    for (const [name, property] of Object.entries(schema.properties)) {
      if (name === "kind") continue;
      const isRequired = schema.required.includes(name);
      const field = new Field(name, property, isRequired, values[name]);
      this.fields.set(name, field);
      const isInView = COMMON.has(name) || name in values;
      (isRequired ? first : isInView ? common : others).push(field.element);
    }
    this.summary = el("div", { role: "alert" });
    this.curl = el("div");
    const form = el(
      "form",
      { class: "card", novalidate: true, "aria-label": `New ${kind} job` },
      el("p", {}, prose(schema.description)),
      first,
      common,
      el("details", {}, el("summary", {}, "More options"), others),
      this.summary,
      el("button", { class: "primary" }, "Submit"),
    );
    form.oninput = () => this.showCurl();
    form.onsubmit = (event) => {
      event.preventDefault();
      this.submit();
    };
    this.element = el(
      "div",
      { class: "pair form" },
      form,
      card("The same job with curl", this.curl),
    );
    this.showCurl();
  }

  request() {
    const entries = [...this.fields].map(([name, field]) => [name, field.read()]);
    const given = Object.fromEntries(entries.filter(([, value]) => value !== undefined));
    return withoutDefaults({ kind: this.kind, ...given }, this.schema);
  }

  showCurl() {
    update(this.curl, codeBlock(curlCommand(this.request())));
  }

  async submit() {
    const body = this.request();
    // One key for one request, so that a second click or a lost answer cannot queue it twice.
    if (this.sent.text !== stringify(body)) this.sent = { text: stringify(body), key: randomKey() };
    const headers = { "Idempotency-Key": this.sent.key };
    try {
      const { data: job } = await call("POST", "v1/jobs", { body, headers });
      location.assign(url(`jobs/${job.id}`));
    } catch (error) {
      this.showFaults(error);
    }
  }

  showFaults({ message, errors = [] }) {
    const faults = new Map(errors.map(({ field, detail }) => [field, detail]));
    for (const [name, field] of this.fields) field.showFault(faults.get(name));
    const areAllPlaced =
      faults.size > 0 && [...faults.keys()].every((name) => this.fields.has(name));
    const text = areAllPlaced ? "The job was refused; see the marked fields." : message;
    update(this.summary, el("p", { class: "notice error" }, text));
    this.element.querySelector("[aria-invalid=true]")?.focus();
  }
}

async function earlierRequest(id) {
  try {
    const { data: job } = await persist(() => call("GET", `v1/jobs/${encodeURIComponent(id)}`));
    return { ...job.request, priority: job.priority };
  } catch (error) {
    showRefusal(error.message);
    return null;
  }
}

export async function show(main) {
  document.title = "New job · shardmill";
  main.append(el("div", { class: "heading" }, el("h1", {}, "New job")));
  const query = new URLSearchParams(location.search);
  const schemas = requestSchemas(await describeApi());
  const earlier = query.has("from") ? await earlierRequest(query.get("from")) : null;
  const first = [earlier?.kind, query.get("kind"), ...schemas.keys()].find((kind) =>
    schemas.has(kind),
  );
  const forms = new Map();
  const place = el("div");

  function choose(kind) {
    const schema = schemas.get(kind);
    const values = earlier?.kind === kind ? withoutDefaults(earlier, schema) : {};
    if (!forms.has(kind)) forms.set(kind, new JobForm(kind, schema, values));
    place.replaceChildren(forms.get(kind).element);
  }

  const chip = (kind) =>
    el(
      "label",
      { class: "chip" },
      el("input", { type: "radio", name: "kind", value: kind, checked: kind === first }),
      kind,
    );
  const group = { class: "chips filters", role: "radiogroup", "aria-label": "Kind" };
  const kinds = el("div", group, [...schemas.keys()].map(chip));
  kinds.onchange = ({ target }) => {
    history.replaceState(null, "", url(`new?kind=${target.value}`));
    choose(target.value);
  };
  addEventListener("tokenchange", () => forms.forEach((form) => form.showCurl()));
  // Coming back to the form and submitting it again means a new job.
  addEventListener("pageshow", () => forms.forEach((form) => (form.sent = {})));
  main.append(kinds, place);
  choose(first);
}
