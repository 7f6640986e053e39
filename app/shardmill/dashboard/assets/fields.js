// Turns one property of a request's JSON schema into an input, and what is typed back into JSON.

import { el, prose, update } from "./dom.js";
import * as format from "./format.js";
import { stringify } from "./json.js";

/** The fields that differ from their defaults, `kind` first. */
export function withoutDefaults(request, schema) {
  const fallback = (property) => property?.default ?? (property?.type === "object" ? {} : null);
  const differs = ([name, value]) =>
    stringify(value) !== stringify(fallback(schema?.properties[name]));
  return { kind: request.kind, ...Object.fromEntries(Object.entries(request).filter(differs)) };
}

/** What a job was submitted with. */
export const submitted = ({ request, priority, labels }) => ({ ...request, priority, labels });

// Text that an input would lose or change, such as a line break, stands in JSON's quotes.
const quoted = (text) => (/^$|^["\s]|\s$|\p{Cc}/u.test(text) ? stringify(text) : text);

function unquoted(text) {
  try {
    return text.startsWith('"') ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

// Each control has its element, `toText` and `toValue`, which gives undefined for an empty one.

const box = () => ({
  input: el("input", { type: "checkbox" }),
  toText: Boolean,
  toValue: Boolean,
});

const menu = (choices, schema) => ({
  input: el(
    "select",
    {},
    schema.default === null && new Option("(default)", ""),
    choices.map((choice) => el("option", {}, choice)),
  ),
  toText: (value) => String(value ?? ""),
  toValue: (text) => choices.find((choice) => String(choice) === text),
});

const list = (typing, takesText) => ({
  input: el("textarea", { ...typing, rows: 2 }),
  help: " One on each line.",
  toText: (value) =>
    value.length === 1 && value[0].includes(",")
      ? stringify(value[0])
      : [value].flat().map(quoted).join("\n"),
  toValue(text) {
    const items = lines(text);
    // One bare line goes as it is, for the daemon to split if the field takes commas.
    if (takesText && items.length === 1 && items[0] === unquoted(items[0])) return items[0];
    return items.length ? items.map(unquoted) : undefined;
  },
});

const pairs = (typing) => ({
  input: el("textarea", { ...typing, rows: 2, placeholder: "name=value" }),
  help: " One `name=value` on each line.",
  toText: (value) =>
    Object.entries(value)
      .map(([name, text]) => `${name}=${quoted(text)}`)
      .join("\n"),
  toValue: (text) =>
    Object.fromEntries(
      lines(text).map((line) => {
        const [name, ...rest] = line.split("=");
        return [name.trim(), unquoted(rest.join("=").trim())];
      }),
    ),
});

const line = (typing, accepts, isToken) => ({
  input: el("input", { type: "text", ...typing }),
  help: isToken && ' A line break is `"\\n"`, with the quotes.',
  toText: (value) => quoted(String(value)),
  toValue(typed) {
    // Space around a pasted path is a slip; in a tokenizer's token it has a meaning.
    const text = isToken ? typed : typed.trim();
    // Anything else is sent as typed, for the daemon to say what is wrong with it.
    if (accepts("integer") && /^-?\d+$/.test(text)) return BigInt(text);
    if (accepts("number") && text && Number.isFinite(Number(text))) return Number(text);
    return text ? unquoted(text) : undefined;
  },
});

function control(name, schema) {
  const variants = schema.anyOf ?? [schema];
  const accepts = (type) => variants.some((variant) => variant.type === type);
  const choices = variants.find((variant) => variant.enum)?.enum;
  const typing = {
    placeholder: [schema.default ?? schema.examples?.[0] ?? ""].flat().join("\n"),
    spellcheck: "false",
    autocapitalize: "off",
  };
  if (accepts("boolean")) return box();
  if (choices) return menu(choices, schema);
  if (accepts("array")) return list(typing, accepts("string"));
  if (accepts("object")) return pairs(typing);
  return line(typing, accepts, name.endsWith("_token"));
}

export class Field {
  constructor(name, schema, isRequired, value) {
    const id = `field-${name}`;
    const { input, help, toText, toValue } = control(name, schema);
    Object.assign(this, { input, schema, isRequired, toValue });
    Object.assign(input, { id, name });
    input.setAttribute("aria-describedby", `${id}-fault ${id}-help`);
    const isBox = input.type === "checkbox";
    if (value !== undefined) this.text = toText(value);
    else if (isBox || input.type === "select-one") this.text = toText(schema.default);
    this.given = value === undefined ? null : { value, text: this.text };
    this.fault = el("p", { id: `${id}-fault`, class: "fault" });
    this.choices = schema["x-choices"] && el("dl", { class: "facts choices" });
    this.element = el(
      "div",
      { class: "field" },
      el("label", { for: id, class: isBox && "check" }, isBox && input, format.label(name)),
      !isBox && input,
      this.fault,
      el("p", { id: `${id}-help`, class: "muted" }, prose(schema.description), help && prose(help)),
      this.choices,
    );
    input.addEventListener("blur", () => this.showEnd());
  }

  /** What the input holds: text, or whether a box is ticked. */
  get text() {
    return this.input[this.input.type === "checkbox" ? "checked" : "value"];
  }

  set text(text) {
    this.input[this.input.type === "checkbox" ? "checked" : "value"] = text;
  }

  /** The value to send. One that came from an earlier job and was not touched is that very one. */
  read() {
    if (this.element.hidden) return undefined;
    return this.given?.text === this.text ? this.given.value : this.toValue(this.text);
  }

  /** Follow the schema's conditions on other fields, whose values `valueOf` gives. */
  adapt(valueOf) {
    const holds = (conditions) =>
      Object.entries(conditions).every(([name, values]) => values.includes(valueOf(name) ?? null));
    const { "x-only-with": onlyWith, "x-required-with": requiredWith } = this.schema;
    this.element.hidden = !holds(onlyWith ?? {});
    this.input.required = this.isRequired || Boolean(requiredWith && holds(requiredWith));
    this.element.classList.toggle("required", this.input.required);
    if (!this.choices) return;
    const choice = ([name, purpose]) =>
      el(
        "div",
        { class: name !== this.text && "muted" },
        el("dt", {}, name === this.text ? el("b", {}, name) : name),
        el("dd", {}, prose(purpose)),
      );
    update(this.choices, Object.entries(this.schema["x-choices"]).map(choice));
  }

  /** The end of a long path is the part that tells it from others. */
  showEnd() {
    if (this.input.type === "text") this.input.scrollLeft = this.input.scrollWidth;
  }

  showFault(text) {
    update(this.fault, text);
    this.input.setAttribute("aria-invalid", Boolean(text));
    if (text) this.element.closest("details")?.setAttribute("open", "");
  }
}
