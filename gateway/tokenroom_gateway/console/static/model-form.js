// Reads the fields that the console's forms share, and explains their mistakes.

import { Refusal } from "./api.js";

const mistake = (field, words) => new Refusal(words, "bad_request", field.name);

function numbers(field) {
  const pairs = field.value.replace(/\s*=\s*/g, "=").split(/[\s,]+/).filter(Boolean);
  const entries = pairs.map((pair) => {
    const [, name, value] = pair.match(/^([\w-]+)=(.+)$/) ?? [];
    if (!Number.isFinite(Number(value))) throw mistake(field, "should look like `temperature=0.6, top_k=20`.");
    return [name.replaceAll("-", "_"), Number(value)];
  });
  return entries.length > 0 && Object.fromEntries(entries);
}

/** Returns the values that are set, or false if none is. */
export function given(values) {
  const entries = Object.entries(values).filter(([, value]) => value);
  return entries.length > 0 && Object.fromEntries(entries);
}

/** Throws for the first of these fields that is missing, or is not the number it should be. */
export function check(fields) {
  for (const field of fields) {
    if (field.required && !field.value.trim()) throw mistake(field, "is needed.");
    if (field.type !== "number" || field.validity.valid) continue;
    throw mistake(field, field.min === "0" ? "should be a whole number, 0 or more." : "should be a whole number above 0.");
  }
}

/** Returns the source and how to load it, as an order has them. */
export function sourceAndOptions(fields) {
  const text = (name) => fields[name].value.trim();
  const options = given({
    thinking: text("thinking"),
    pooling: text("pooling"),
    sampling: numbers(fields.sampling),
    thinking_sampling: numbers(fields.thinking_sampling),
    embedding: fields.embedding.checked,
    optional_tools: fields.optional_tools.checked,
    opens_thinking: fields.opens_thinking.checked,
  });
  const sizes = { ctx: Number(text("ctx")), slots: Number(text("slots")), allowSpill: fields.allowSpill.checked };
  return { source: text("source"), ...given({ draft: text("draft"), options, ...sizes }) };
}

/** Empties the form and enters these values. No optional setting is ever filled in out of sight. */
export function fillAfresh(form, values) {
  const optional = form.querySelector("details");
  form.reset();
  optional.open = false;
  for (const [name, value] of Object.entries(values).filter(([, value]) => value)) {
    const field = form.elements[name];
    if (field.type === "checkbox") field.checked = true;
    else field.value = value;
    optional.open ||= optional.contains(field);
  }
}

/** Goes to the field that a refusal is about, and returns the refusal under that field's label. */
export function atItsField(form, error) {
  const [name, setting] = (error.param ?? "").replace(/^options\./, "").split(".");
  const field = name && form.elements.namedItem(name);
  if (!field) return error;
  field.closest("details")?.setAttribute("open", "");
  field.focus();
  const label = field.closest("label").firstChild.data.trim();
  return new Error(`${label}${setting ? `: \`${setting}\`` : ""} ${error.message}`);
}
