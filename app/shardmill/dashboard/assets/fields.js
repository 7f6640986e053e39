// Turns one property of a request's JSON schema into an input, and what is typed back into JSON.

import { el, prose, update } from "./dom.js";
import * as format from "./format.js";
import { stringify } from "./json.js";

/** The fields that differ from their defaults, `kind` first. */
export function withoutDefaults(request, schema) {
  const differs = ([name, value]) =>
    stringify(value) !== stringify(schema?.properties[name]?.default ?? null);
  return { kind: request.kind, ...Object.fromEntries(Object.entries(request).filter(differs)) };
}

const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

/** Returns the element, and a function that gives its value, or undefined if it is empty. */
function control(name, schema) {
  const variants = schema.anyOf ?? [schema];
  const accepts = (type) => variants.some((variant) => variant.type === type);
  const choices = variants.find((variant) => variant.enum)?.enum;
  const hint = schema.default ?? schema.examples?.[0] ?? "";
  const typing = {
    placeholder: [hint].flat().join("\n"),
    spellcheck: "false",
    autocapitalize: "off",
  };
  if (accepts("boolean")) {
    const box = el("input", { type: "checkbox" });
    return [box, () => box.checked];
  }
  if (choices) {
    const options = choices.map((choice) => el("option", {}, choice));
    const select = el(
      "select",
      {},
      schema.default === null && new Option("(default)", ""),
      options,
    );
    return [select, () => choices.find((choice) => String(choice) === select.value)];
  }
  if (accepts("array")) {
    const area = el("textarea", { ...typing, rows: 2 });
    return [area, () => (area.value.trim() ? lines(area.value) : undefined)];
  }
  const input = el("input", { type: "text", ...typing });
  const read = () => {
    // Space around a pasted path is a slip; in a tokenizer's token it has a meaning.
    const text = name.endsWith("_token") ? input.value : input.value.trim();
    // Anything else is sent as typed, for the daemon to say what is wrong with it.
    if (accepts("integer") && /^-?\d+$/.test(text)) return BigInt(text);
    if (accepts("number") && text && Number.isFinite(Number(text))) return Number(text);
    return text || undefined;
  };
  return [input, read];
}

export class Field {
  constructor(name, schema, isRequired, value) {
    const id = `field-${name}`;
    [this.input, this.read] = control(name, schema);
    Object.assign(this.input, { id, name, required: isRequired });
    this.input.setAttribute("aria-describedby", `${id}-fault ${id}-help`);
    const isBox = this.input.type === "checkbox";
    const isList = this.input.type === "textarea";
    if (isBox) this.input.checked = value ?? schema.default;
    else if (value !== undefined) this.input.value = [value].flat().join("\n");
    else if (this.input.type === "select-one") this.input.value = schema.default ?? "";
    this.fault = el("p", { id: `${id}-fault`, class: "fault" });
    const label = el(
      "label",
      { for: id, class: isBox && "check" },
      isBox && this.input,
      format.label(name),
    );
    const help = [prose(schema.description), isList && " One on each line."];
    this.element = el(
      "div",
      { class: isRequired ? "field required" : "field" },
      label,
      !isBox && this.input,
      this.fault,
      el("p", { id: `${id}-help`, class: "muted" }, help),
    );
    this.input.addEventListener("input", () => this.showFault(null));
  }

  showFault(text) {
    update(this.fault, text);
    this.input.setAttribute("aria-invalid", Boolean(text));
    if (text) this.element.closest("details")?.setAttribute("open", "");
  }
}
