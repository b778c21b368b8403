// The pins and edits of the conversation that is shown. The service checks each before it is added.

import { check } from "./api.js";
import { $, isPartOfCharacter, pinColour, showChips, visible } from "./dom.js";

const MOST_PINS = 16, MOST_EDITS = 4; // the service's limits

export function describeEdit({ kind, source, target, alpha, layers }) {
  const words = [source, target].filter(Boolean).map(visible).join(" → ");
  const where = layers && (layers.length > 1 ? `, layers ${layers[0]}-${layers.at(-1)}` : `, layer ${layers[0]}`);
  return `${kind} ${words} (${alpha}${where ?? ""})`;
}

export class Probes {
  #conversation;
  #shown = {};
  #checks = Promise.resolve(); // one at a time, so that each sees those before it

  constructor({ onChange, onFailure }) {
    Object.assign(this, { onChange, onFailure });
  }

  show(conversation) {
    const { pins, edits, workspace } = (this.#conversation = conversation);
    $("workspace").value = workspace;
    if (pins !== this.#shown.pins) {
      const onRemove = (pins) => this.#change(conversation, { pins });
      showChips($("pins"), pins, { name: visible, onRemove, heir: $("pin-word") });
      [...$("pins").children].forEach((chip, index) => chip.style.setProperty("--colour", pinColour(index)));
    }
    if (edits !== this.#shown.edits) {
      const onRemove = (edits) => this.#change(conversation, { edits });
      showChips($("edits"), edits, { name: describeEdit, onRemove, heir: $("edit-form").elements.alpha });
    }
    this.#shown = { pins, edits };
  }

  pin(token) {
    const word = token.trim() || token;
    this.#inTurn(async (conversation, model) => {
      if (isPartOfCharacter(token)) throw new Error("That token is only part of a character, so it cannot be pinned.");
      if (!conversation.pins.includes(word)) {
        if (conversation.pins.length === MOST_PINS) throw new Error(`There can be ${MOST_PINS} pins. Click one to remove it first.`);
        await check(model, { lens: { type: "logit", layers: [0], pinned: [word] } });
      }
      if ($("pin-word").value === token) $("pin-form").reset();
      return { pins: [...new Set([...conversation.pins, word])] };
    });
  }

  addEdit(edit) {
    this.#inTurn(async (conversation, model) => {
      if (conversation.edits.some((other) => JSON.stringify(other) === JSON.stringify(edit))) return {};
      if (conversation.edits.length === MOST_EDITS) throw new Error(`There can be ${MOST_EDITS} edits. Click one to remove it first.`);
      await check(model, conversation.editFields([edit]));
      return { edits: [...conversation.edits, edit] };
    });
  }

  setWorkspace(workspace) {
    this.#change(this.#conversation, { workspace });
  }

  #inTurn(findChanges) {
    const conversation = this.#conversation;
    const model = conversation.last?.settings.model || $("model").value;
    const run = async () => this.#change(conversation, await findChanges(conversation, model));
    this.#checks = this.#checks.then(run).catch(this.onFailure);
  }

  #change(conversation, changes) {
    Object.assign(conversation, changes);
    conversation.followControls();
    this.onChange(changes);
  }
}
