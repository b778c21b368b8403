// The forms beside the conversation, read as fields of a request.

import { $ } from "./dom.js";

const STRENGTHS = { steer: 0.015, ablate: 1, swap: 1 };

export const chosen = (name) => document.querySelector(`[name=${name}]:checked`).value;

const keptFields = () => [...document.querySelectorAll("#prompt, #workspace, #modes input, #sampling :is(input, select, textarea)")];
const keyOf = (field) => (field.type === "radio" ? field.value : field.id || field.name);
const stateOf = (field) => (field.type === "radio" ? "checked" : "value");

/** All that was typed, but for the API key. */
export const readForms = () => Object.fromEntries(keptFields().map((field) => [keyOf(field), field[stateOf(field)]]));

export function restoreForms(values) {
  for (const field of keptFields()) field[stateOf(field)] = values[keyOf(field)] ?? field[stateOf(field)];
}

/** A seed is always sent, so that an edited reply differs from the plain one by its edits alone. */
export function readSettings() {
  const given = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  const seed = Math.floor(Math.random() * 2 ** 31);
  const sampling = { model: $("model").value, seed, ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])) };
  if (chosen("mode") !== "chat") return sampling;
  const messages = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  return { ...sampling, messages, reasoning_effort: $("thinking").value || undefined, tools: readTools() };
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

/** The fields that make a reply an edited one, or null. */
export function readEdits(edits) {
  const [lens, workspace_off] = [$("lens-settings").elements.type.value || undefined, $("workspace").value || undefined];
  if ($("edit-form").hidden || !(edits.length || workspace_off)) return null;
  return { interventions: edits.map((edit) => ({ ...edit, lens })), workspace_off };
}

export function readLens(pinned) {
  const form = $("lens-settings");
  const { type, words_only, whole_prompt } = form.elements;
  if (form.hidden || !type.value) return undefined;
  const prompt_positions = whole_prompt.checked ? "all" : "last";
  return { type: type.value, words_only: words_only.checked, prompt_positions, pinned };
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
  const { type } = $("lens-settings").elements;
  type.options[0].disabled = !jacobian;
  if (type.value) type.value = jacobian ? "jacobian" : "logit";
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
