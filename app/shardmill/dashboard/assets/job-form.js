// The form of one kind of job. Its fields come from the schema of that kind's request.

import { call, url } from "./api.js";
import { codeBlock, curlCommand } from "./curl.js";
import { card, el, prose, update } from "./dom.js";
import { blamedField, outcome, plan } from "./dry-run.js";
import { Field, withoutDefaults } from "./fields.js";
import * as format from "./format.js";
import { stringify } from "./json.js";

// These and the required fields are in view; the others are folded away.
const COMMON = new Set(
  "format dp keep converted tensors tokenizer append_eod shuffle metrics overwrite".split(" "),
);
const UNKNOWN =
  "No answer came, so the job may or may not be queued. Submitting it again makes no second job.";

const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export class JobForm {
  /** `values` are those of an earlier job, and `draft` is what was typed before a reload. */
  constructor(kind, schema, values, draft) {
    Object.assign(this, { kind, schema, fields: new Map(), faults: new Map(), sent: draft?.sent });
    const [first, common, others] = [[], [], []];
    for (const [name, property] of Object.entries(schema.properties)) {
      if (name === "kind" || name === "dry_run" || property["x-hidden"]) continue;
      const isRequired = schema.required.includes(name);
      const field = new Field(name, property, isRequired, values[name]);
      this.fields.set(name, field);
      const isTyped = name in (draft?.texts ?? {}) && draft.texts[name] !== field.text;
      if (isTyped) field.text = draft.texts[name];
      const isInView = COMMON.has(name) || name in values || isTyped || property["x-required-with"];
      (isRequired ? first : isInView ? common : others).push(field.element);
    }
    this.summary = el("div", { role: "alert", tabindex: -1 });
    [this.curl, this.plan] = [el("div"), el("div")];
    this.submitButton = el("button", { class: "primary" });
    this.dryRunButton = el("button", { type: "button", onclick: () => this.dryRun() });
    const form = el(
      "form",
      { class: "card", novalidate: true, autocomplete: "off", "aria-label": `New ${kind} job` },
      el("p", {}, prose(schema.description)),
      first,
      common,
      el("details", {}, el("summary", {}, "More options"), others),
      this.summary,
      el(
        "div",
        { class: "buttons" },
        this.submitButton,
        "dry_run" in schema.properties && this.dryRunButton,
      ),
    );
    form.oninput = ({ target }) => this.noteEdit(target.name);
    form.onsubmit = (event) => {
      event.preventDefault();
      this.submit();
    };
    const left = el("div", { class: "stack" }, form, this.plan);
    this.element = el(
      "div",
      { class: "pair form" },
      left,
      card("The same job with curl", this.curl),
    );
    this.adapt();
    this.showWaiting(null);
    addEventListener("tokenneeded", () => this.adapt());
    addEventListener("tokenchange", () => {
      this.adapt();
      if (!this.faults.size) this.showFaults();
    });
    addEventListener("pageshow", () => this.showWaiting(null));
  }

  request() {
    const entries = [...this.fields].map(([name, field]) => [name, field.read()]);
    const given = Object.fromEntries(entries.filter(([, value]) => value !== undefined));
    return withoutDefaults({ kind: this.kind, ...given }, this.schema);
  }

  adapt() {
    for (const field of this.fields.values()) field.adapt((name) => this.fields.get(name)?.read());
    update(this.curl, codeBlock(curlCommand(this.request())));
  }

  /** In the entry of the browser's history, so that it outlasts a reload, and no more. */
  keepDraft() {
    const texts = Object.fromEntries([...this.fields].map(([name, { text }]) => [name, text]));
    try {
      history.replaceState({ ...history.state, [this.kind]: { texts, sent: this.sent } }, "");
    } catch {
      // Browsers limit how often; the next key saves it.
    }
  }

  noteEdit(edited) {
    this.adapt();
    this.keepDraft();
    // An error goes with an edit of its own field, or of one that it speaks of.
    const stands = ([name, text]) =>
      name !== edited &&
      !this.fields.get(name).element.hidden &&
      !text.includes(format.flag(edited));
    this.showFaults(new Map([...this.faults].filter(stands)));
    this.plan.replaceChildren();
    if (this.waiting === this.dryRunButton) this.showWaiting(null);
  }

  showWaiting(button) {
    this.waiting = button;
    this.turn = Symbol();
    this.submitButton.textContent = button === this.submitButton ? "Submitting…" : "Submit";
    this.dryRunButton.textContent = button === this.dryRunButton ? "Planning…" : "Dry run";
    for (const each of [this.submitButton, this.dryRunButton]) {
      each.setAttribute("aria-disabled", Boolean(button));
    }
    if (button) this.showFaults();
  }

  async submit() {
    if (this.waiting) return;
    const body = this.request();
    // One key for one request, so that a lost answer cannot lead to its being queued twice.
    if (this.sent?.text !== stringify(body))
      this.sent = { text: stringify(body), key: randomKey() };
    this.keepDraft();
    this.showWaiting(this.submitButton);
    try {
      const headers = { "Idempotency-Key": this.sent.key };
      const { data: job } = await call("POST", "v1/jobs", { body, headers });
      this.sent = undefined; // coming back and submitting again means a new job
      this.keepDraft();
      location.assign(url(`jobs/${job.id}`));
    } catch (error) {
      this.showWaiting(null);
      this.refuse(error.status ? error.message : UNKNOWN, error.errors);
    }
  }

  async dryRun() {
    if (this.waiting) return;
    this.showWaiting(this.dryRunButton);
    this.plan.replaceChildren();
    const { turn } = this;
    const isWanted = () => this.turn === turn;
    try {
      const body = { ...this.request(), dry_run: true };
      const job = await outcome((await call("POST", "v1/jobs", { body })).data, isWanted);
      if (job?.state === "succeeded") {
        this.plan.replaceChildren(plan(job, (text) => this.reworded(text)));
        this.plan.scrollIntoView({ block: "nearest" });
      } else if (job?.error) {
        this.refuse(job.error.detail, [{ field: blamedField(job), detail: job.error.detail }]);
      } else if (job) this.refuse("The dry run was cancelled.");
    } catch (error) {
      if (isWanted()) this.refuse(error.message, error.errors);
    }
    if (isWanted()) this.showWaiting(null);
  }

  reworded(text) {
    return format.withFieldNames(text, [...this.fields.keys()]);
  }

  refuse(message, errors = []) {
    const placed = errors.filter(({ field }) => this.fields.get(field)?.element.hidden === false);
    const faults = new Map(placed.map(({ field, detail }) => [field, detail]));
    this.showFaults(faults, (!placed.length || placed.length < errors.length) && message);
    const first = this.element.querySelector("[aria-invalid=true]") ?? this.summary;
    first.focus({ preventScroll: true });
    first.scrollIntoView({ block: "center" });
  }

  showFaults(faults = new Map(), message = null) {
    this.faults = faults;
    for (const [name, field] of this.fields) {
      field.showFault(faults.has(name) && this.reworded(faults.get(name)));
    }
    const text = message || (faults.size > 0 && "The job was refused; see the marked fields.");
    update(this.summary, text && el("p", { class: "notice error" }, this.reworded(text)));
  }
}
