// The page for a new job, with a form for each kind.

import { call, describeApi, persist, requestSchemas, tryToken, url } from "./api.js";
import { chip, el } from "./dom.js";
import { submitted, withoutDefaults } from "./fields.js";
import { JobForm } from "./job-form.js";
import { showRefusal } from "./notices.js";
import { tokenChange } from "./settings.js";

async function earlierRequest(id) {
  try {
    const { data: job } = await persist(() => call("GET", `v1/jobs/${encodeURIComponent(id)}`));
    return submitted(job);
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
  const first = [query.get("kind"), earlier?.kind, ...schemas.keys()].find((kind) =>
    schemas.has(kind),
  );
  const forms = new Map();
  const place = el("div");

  function choose(kind) {
    const schema = schemas.get(kind);
    const values = earlier?.kind === kind ? withoutDefaults(earlier, schema) : {};
    if (!forms.has(kind)) forms.set(kind, new JobForm(kind, schema, values, history.state?.[kind]));
    place.replaceChildren(forms.get(kind).element);
    forms.get(kind).fields.forEach((field) => field.showEnd());
  }

  const chips = [...schemas.keys()].map((kind) => chip("radio", "kind", kind, kind === first));
  const group = { class: "chips filters", role: "radiogroup", "aria-label": "Kind" };
  const kinds = el("div", group, chips);
  kinds.onchange = ({ target }) => {
    query.set("kind", target.value);
    history.replaceState(history.state, "", url(`new?${query}`));
    choose(target.value);
  };
  main.append(kinds, place);
  choose(first);
  while (true) {
    await persist(tryToken).catch(({ message }) => showRefusal(message));
    await tokenChange();
  }
}
