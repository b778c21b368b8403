// The forms beside the conversation, read as fields of a request.

import { $ } from "./dom.js";

const STRENGTHS = { steer: 0.015, ablate: 1, swap: 1 };

export const chosen = (name) => document.querySelector(`[name=${name}]:checked`).value;

const keptFields = () => [...document.querySelectorAll(":is(#modes, #sampling, #lens-settings) :is(input, select, textarea)")];
const keyOf = (field) => (field.type === "radio" ? field.value : field.id || field.name);
const stateOf = (field) => (["radio", "checkbox"].includes(field.type) ? "checked" : "value");

/** All that both modes share, but for the API key. */
export const readForms = () => Object.fromEntries(keptFields().map((field) => [keyOf(field), field[stateOf(field)]]));

export function restoreForms(values) {
  for (const field of keptFields()) field[stateOf(field)] = values[keyOf(field)] ?? field[stateOf(field)];
}

/** A seed is always sent, so that an edited reply differs from the plain one by its edits alone. */
export function readSettings(seed = Math.floor(Math.random() * 2 ** 31)) {
  const given = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  const sampling = { model: $("model").value, seed, ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])) };
  if (chosen("mode") !== "chat") return sampling;
  const messages = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const [reasoning_effort, detail] = ["thinking", "detail"].map((id) => $(id).value || undefined);
  return { ...sampling, messages, reasoning_effort, detail, tools: readTools() };
}

/** One function or a list of them, with or without OpenAI's wrapper. */
function readTools() {
  if (!$("tools").value.trim()) return undefined;
  try {
    return [JSON.parse($("tools").value)].flat().map((each) => ({ type: "function", function: each.function ?? each }));
  } catch {
    throw new Error('The tools are not valid JSON. Write one as {"name": "weather", "parameters": {"type": "object"}}.');
  }
}

/** With no type, the service takes the best lens that a model has. */
export function readLens() {
  const { lens, words_only, whole_prompt } = $("lens-settings").elements;
  if (lens.value === "off") return undefined;
  return { type: lens.value || undefined, words_only: words_only.checked, prompt_positions: whole_prompt.checked ? "all" : "last" };
}

export function readEdit() {
  const { alpha, layers, ...edit } = Object.fromEntries(new FormData($("edit-form")));
  const [first, last = first] = layers.split("-").map(Number).sort((a, b) => a - b);
  const range = Array.from({ length: last - first + 1 }, (_, index) => first + index);
  return { ...edit, alpha: Number(alpha), ...(layers && { layers: range }) };
}

/** Offers what this model has, as GET /v1/lens tells it. */
export function fitToModel({ enabled, layers, band, jacobian }) {
  $("lens-settings").hidden = $("edit-form").hidden = !enabled;
  if (!enabled) return;
  const [best, logit] = $("lens-settings").elements.lens.options;
  best.text = jacobian ? "Jacobian lens" : "Logit lens";
  logit.hidden = !jacobian;
  $("edit-form").elements.layers.placeholder = band.join("-");
  $("lens-facts").textContent =
    `${layers} layers; edits act best in ${band.join(" to ")}. ` +
    (jacobian ? `The Jacobian lens was fitted on ${jacobian.texts} texts.` : "For a Jacobian lens, serve with --lens.");
}

export function fitToEditKind() {
  const { kind, source, target, alpha } = $("edit-form").elements;
  for (const [input, unusedBy] of [[source, "steer"], [target, "ablate"]]) {
    input.disabled = input.parentElement.hidden = kind.value === unusedBy;
    input.parentElement.classList.toggle("wide", kind.value !== "swap");
  }
  alpha.max = kind.value === "steer" ? 1 : 100; // the service never steers by more than a state's own length
  alpha.min = -alpha.max;
  alpha.value = STRENGTHS[kind.value];
}
