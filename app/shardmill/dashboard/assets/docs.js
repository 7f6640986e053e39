// The reference of the HTTP API, drawn from the daemon's OpenAPI document.

import { describeApi, tryToken, url } from "./api.js";
import { codeBlock, curlCommand, waitingLoop } from "./curl.js";
import { el, folded, prose, table } from "./dom.js";
import { stringify } from "./json.js";

const code = (text) => el("code", {}, text);
const joined = (parts, between) =>
  parts.flatMap((part, index) => (index ? [between, part] : [part]));

function typeOf(schema = {}) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return el("a", { href: `#${name}` }, name);
  }
  if (schema.anyOf ?? schema.oneOf)
    return joined((schema.anyOf ?? schema.oneOf).map(typeOf), " or ");
  if ("const" in schema) return code(schema.const);
  if (schema.enum) return joined(schema.enum.map(code), " | ");
  if (schema.items) return ["list of ", typeOf(schema.items)];
  const { minimum, maximum } = schema;
  const range =
    minimum !== undefined &&
    (maximum === undefined ? ` from ${minimum}` : ` ${minimum} to ${maximum}`);
  return [schema.type, range];
}

function fieldRow(name, schema, isRequired, description = schema.description) {
  const fallback = "default" in schema && code(JSON.stringify(schema.default));
  return [code(name), typeOf(schema), isRequired ? "required" : fallback, prose(description)];
}

const fieldTable = (name, rows) => table(name, [name, "Type", "Default", "Meaning"], rows);

function operationCard({
  method,
  path,
  operationId: id,
  description,
  parameters,
  requestBody,
  responses,
}) {
  const body = requestBody?.content["application/json"];
  const answers = Object.entries(responses).map(([status, answer]) => [
    code(status),
    typeOf(Object.values(answer.content ?? {})[0]?.schema),
    prose(answer.description),
  ]);
  const parameterRows = parameters?.map(
    ({ name, schema, required, description: text, in: place }) =>
      fieldRow(name, schema, required, `${text ?? ""} In the ${place}.`),
  );
  return el(
    "section",
    { class: "card", id },
    el("h2", {}, el("span", { class: "badge" }, method), " ", code(path)),
    description.split("\n\n").map((paragraph) => el("p", {}, prose(paragraph))),
    id === "get_job" && [el("h3", {}, "Waiting until a job ends"), codeBlock(waitingLoop())],
    parameterRows && fieldTable("Parameter", parameterRows),
    body && el("p", {}, "The body is a ", typeOf(body.schema), "."),
    Object.entries(body?.examples ?? {}).map(([name, { value }]) =>
      folded(`Example: ${name}`, () => codeBlock(curlCommand(value))),
    ),
    table("Answers", ["Status", "Body", "Meaning"], answers),
  );
}

function schemaCard([name, schema]) {
  const rows = Object.entries(schema.properties ?? {}).map(([field, property]) =>
    fieldRow(field, property, schema.required?.includes(field)),
  );
  return el(
    "section",
    { class: "card", id: name },
    el("h2", {}, name),
    schema.description && el("p", {}, prose(schema.description)),
    rows.length ? fieldTable("Field", rows) : el("p", {}, typeOf(schema)),
    schema.examples?.map((example) => folded("Example", () => codeBlock(stringify(example)))),
  );
}

export async function show(main) {
  document.title = "HTTP API · shardmill";
  const { info, paths, components } = await describeApi();
  await tryToken({ asks: false }).catch(() => {}); // for the examples' sake
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, rest]) => ({
      method: method.toUpperCase(),
      path,
      ...rest,
    })),
  );
  const entry = (id, text) => el("a", { href: `#${id}` }, text);
  const contents = el(
    "nav",
    { "aria-label": "Contents" },
    el("h2", {}, "Routes"),
    operations.map(({ operationId, method, path }) => entry(operationId, `${method} ${path}`)),
    el("h2", {}, "Objects"),
    Object.keys(components.schemas).map((name) => entry(name, name)),
  );
  const introduction =
    `Version ${info.version}. If the daemon has tokens, requests to \`/v1\` and \`/metrics\` ` +
    "carry `Authorization: Bearer TOKEN`. Refusals follow RFC 9457.";
  const cards = [operations.map(operationCard), Object.entries(components.schemas).map(schemaCard)];
  const source = el("a", { class: "button", href: url("openapi.json") }, "openapi.json");
  main.append(
    el("div", { class: "heading" }, el("h1", {}, "HTTP API"), source),
    el("p", { class: "muted" }, prose(introduction)),
    el("div", { class: "reference" }, contents, el("div", { class: "stack" }, cards)),
  );
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
}
