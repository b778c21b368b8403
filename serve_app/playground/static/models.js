// The list of models, and what each one's lens can do. Either may have to wait until the service is ready.

import { get } from "./api.js";
import { $ } from "./dom.js";

const NOTICE_AFTER_MS = 400, RETRY_MS = 1000;
const LOADING = "The model is loading. This page goes on by itself.";

const answers = new Map(); // by route: the promise of its answer
let waits = 0;

/** Makes the next calls ask again, since models change while the service runs, and differ between keys. */
export const forgetModels = () => answers.clear();

/** Fills the list, and chooses `wanted` if nothing is chosen yet. */
export async function listModels(wanted) {
  const writers = (await ask("v1/models")).data.filter((model) => !model.dimensions);
  const chosen = $("model").value || wanted;
  const label = ({ id, parent }) => (parent ? `${id} (adapter)` : id);
  $("model").replaceChildren(...writers.map((model) => new Option(label(model), model.id, false, model.id === chosen)));
}

/** What GET /v1/lens says, once the model is loaded. With no name, it is about the first in the list. */
export async function describe(model) {
  if (!model) await listModels();
  return ask(`v1/lens?${new URLSearchParams({ model: model || $("model").value })}`);
}

function ask(route) {
  if (!answers.has(route)) {
    answers.set(route, whenReady(route));
    answers.get(route).catch(() => answers.delete(route));
  }
  return answers.get(route);
}

async function whenReady(route) {
  const notify = (text) => Object.assign($("waiting"), { textContent: text, hidden: false });
  const slow = setTimeout(notify, NOTICE_AFTER_MS, LOADING);
  waits++;
  try {
    for (;;) {
      try {
        return await get(route);
      } catch (error) {
        if (![0, 502, 503].includes(error.status)) throw error;
        clearTimeout(slow);
        notify(error.status ? LOADING : "Waiting for gemma-serve to start.");
        await new Promise((resume) => setTimeout(resume, RETRY_MS));
      }
    }
  } finally {
    clearTimeout(slow);
    if (--waits === 0) $("waiting").hidden = true;
  }
}
