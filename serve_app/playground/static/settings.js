// The forms beside the conversation, read as fields of a request.

import { $ } from "./dom.js";

const STRENGTHS = { steer: 0.015, ablate: 1, swap: 1 };

export const chosen = (name) => document.querySelector(`[name=${name}]:checked`).value;

/** A seed is always sent, so that an edited reply differs from the plain one by its edits alone. */
export function readSampling() {
  const given = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  const seed = Math.floor(Math.random() * 2 ** 31);
  return { model: $("model").value, seed, ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])) };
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
  const lens = $("lens-settings").elements.type.value || undefined;
  return { ...edit, alpha: Number(alpha), lens, ...(layers && { layers: range }) };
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
  alpha.value = STRENGTHS[kind.value];
}
