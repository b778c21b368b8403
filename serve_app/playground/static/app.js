// What each control does to the conversations, the pins and the edits.

import { Failure, asCurl, check, get } from "./api.js";
import { Conversation, repliesOf } from "./conversation.js";
import { showDetails } from "./details.js";
import { $, element, isPartOfCharacter, pinColour, visible } from "./dom.js";
import { Heatmap } from "./heatmap.js";
import { acceptImages, attached, contentOf, partsOf, setAttached } from "./images.js";
import { chosen, fitToEditKind, fitToModel, readEdit, readEdits, readForms, readLens, readSettings, restoreForms } from "./settings.js";
import { load, save } from "./storage.js";
import { Transcript, describeEdit } from "./transcript.js";

const MOST_PINS = 16, MOST_EDITS = 4; // the service's limits

const saved = load();
const hooks = { readLens: () => readLens(pins), onChange: draw, onFailure: (error) => report(error.message) };
const conversations = {
  chat: new Conversation(saved.conversations?.chat ?? [], hooks),
  completion: new Conversation(saved.conversations?.completion ?? [], hooks),
};
let { pins = [], edits = [] } = saved;
let band = [];
let seeing = []; // the models that take images
let setUp = Promise.resolve(); // finding the model, reading images, and checking pins and edits

const current = () => conversations[chosen("mode")];
const shownReply = () => current().last?.[chosen("side")] ?? current().last?.plain;

const heatmap = new Heatmap($("heatmap"), {
  onPin: pin,
  onSelect: () => showDetails(shownReply().columns, heatmap.selected, pins, pin),
});
const transcript = new Transcript($("transcript"), {
  onRunAgain: (turn, reply) => prepare(() => current().write(turn, reply)),
  onTakeBack: takeBack,
});

/** Runs short calls one after another. Stop does not cancel them, and no reply holds them up. */
function prepare(work) {
  setUp = setUp.then(() => (report(""), work())).catch((error) => report(error.message));
}

function report(problem) {
  $("problem").textContent = problem;
  $("problem").hidden = !problem;
  if (problem) $("problem").scrollIntoView({ block: "nearest" });
}

function draw() {
  const conversation = current(), [call] = conversation.openCalls;
  const isRunning = Object.values(conversations).some((each) => each.isRunning);
  if (!isRunning && document.activeElement === $("stop")) $("prompt").focus();
  $("send").disabled = !conversation.canSend;
  $("stop").disabled = !isRunning;
  $("attach").hidden = chosen("mode") !== "chat" || !seeing.includes($("model").value);
  $("chat-fields").hidden = chosen("mode") !== "chat";
  $("prompt").placeholder = call ? `Type what ${call.function.name} returned.` : "Enter sends. Shift+Enter starts a new line.";
  $("lens").hidden = !repliesOf(conversation.last).some(({ columns }) => columns.length);
  $("sides").hidden = !conversation.last?.edited;
  transcript.show(conversation.turns);
  heatmap.show(shownReply() ?? { columns: [] }, band, pins);
}

// The conversation

async function send() {
  if (!current().canSend || !($("prompt").value || attached().length) || !$("sampling").reportValidity()) return;
  if (attached().length && $("attach").hidden) throw new Failure("Only a chat with a model that sees takes images. Remove them first.");
  if (!$("model").value) await listModels();
  current().send(contentOf($("prompt").value), readSettings(), readEdits(edits));
  if (chosen("mode") === "chat") $("prompt").value = "";
  setAttached([]);
  heatmap.forgetSelection();
  transcript.follow();
}

function takeBack(turn) {
  const { text, images } = partsOf(turn.prompt ?? turn.message.content);
  $("prompt").value = [...new Set([text, $("prompt").value])].filter(Boolean).join("\n");
  setAttached([...images, ...attached()]);
  current().remove([turn]);
  $("prompt").focus();
}

function stop() {
  for (const each of Object.values(conversations)) each.stop();
}

function clear() {
  if (current().last && confirm("Erase this conversation?")) current().remove(current().turns);
}

async function copyAsCurl() {
  const { last } = current();
  const isSent = last && ["", last.prompt].includes($("prompt").value) && !attached().length;
  const turn = isSent ? last : current().nextTurn(contentOf($("prompt").value), readSettings());
  $("curl-text").value = asCurl(current().bodyOf(turn, readEdits(edits)));
  // Browsers keep the clipboard from pages that come over plain HTTP from another machine.
  const copied = await navigator.clipboard?.writeText($("curl-text").value).then(() => true, () => false);
  $("curl-title").textContent = copied ? "Copied to the clipboard" : "Copy this command";
  $("curl").showModal();
  $("curl-text").select();
}

// Pins and edits

function pin(token) {
  const word = token.trim() || token;
  prepare(async () => {
    if (isPartOfCharacter(token)) throw new Failure("That token is only part of a character, so it cannot be pinned.");
    if (!pins.includes(word)) {
      if (pins.length === MOST_PINS) throw new Failure(`There can be ${MOST_PINS} pins. Click one to remove it first.`);
      await check({ lens: { type: "logit", layers: [0], pinned: [...pins, word] } });
      setPins([...pins, word]);
    }
    if ($("pin-word").value === token) $("pin-form").reset();
    const isRanked = ({ columns }) => columns.length && columns.every(({ layers }) => Object.hasOwn(layers[0].pinned, word));
    if (!repliesOf(current().last).every(isRanked)) current().reread();
  });
}

function addEdit(edit) {
  prepare(async () => {
    if (edits.some((other) => JSON.stringify(other) === JSON.stringify(edit))) return; // as from a double click
    if (edits.length === MOST_EDITS) throw new Failure(`There can be ${MOST_EDITS} edits. Click one to remove it first.`);
    await check(readEdits([...edits, edit]));
    setEdits([...edits, edit]);
  });
}

function setPins(words) {
  pins = words;
  showChips($("pins"), pins, visible, setPins, $("pin-word"));
  [...$("pins").children].forEach((chip, index) => chip.style.setProperty("--colour", pinColour(index)));
  draw();
}

function setEdits(changed) {
  edits = changed;
  showEdits();
  current().setEdits(readEdits(edits));
  if (current().last?.edited) transcript.follow();
}

const showEdits = () => showChips($("edits"), edits, describeEdit, setEdits, $("edit-form").elements.alpha);

/** Each chip is a button that removes its item, and hands the focus on. */
function showChips(parent, items, label, onChange, heir) {
  const chips = items.map((item) => {
    const click = () => {
      onChange(items.filter((other) => other !== item));
      heir.focus({ preventScroll: true });
    };
    return element("button", { type: "button", class: "chip", "aria-label": `Remove ${label(item)}`, click }, label(item));
  });
  parent.replaceChildren(...chips);
}

// Models

async function listModels() {
  const wanted = $("model").value || saved.model;
  const models = (await whenReady("v1/models")).data.filter((model) => !model.dimensions); // which only embed
  $("model").replaceChildren(...models.map(({ id, parent }) => new Option(parent ? `${id} (adapter)` : id, id, false, id === wanted)));
  await describeModel();
}

async function describeModel() {
  const facts = await whenReady(`v1/lens?${new URLSearchParams({ model: $("model").value })}`);
  seeing = (await get("v1/models")).data.filter((model) => model.input_modalities?.includes("image")).map(({ id }) => id);
  band = facts.band ?? [];
  fitToModel(facts);
  draw();
}

async function whenReady(route) {
  for (;;) {
    try {
      return await get(route).finally(() => ($("waiting").hidden = true));
    } catch (error) {
      if (![0, 502, 503].includes(error.status)) throw error;
      $("waiting").textContent = error.status ? "The model is loading. This page goes on by itself." : "Waiting for gemma-serve to start.";
      $("waiting").hidden = false;
      await new Promise((resume) => setTimeout(resume, 1000));
    }
  }
}

// Controls

const on = (target, event, action) => target.addEventListener(event, action);
const onSubmit = (id, action) => on($(id), "submit", (event) => (event.preventDefault(), action()));
const keep = () => save({ conversations, pins, edits, forms: readForms(), images: attached(), model: $("model").value });

onSubmit("composer", () => prepare(send));
onSubmit("pin-form", () => pin($("pin-word").value));
onSubmit("edit-form", () => addEdit(readEdit()));
onSubmit("lens-settings", () => {});
on($("stop"), "click", stop);
on($("clear"), "click", clear);
on($("copy"), "click", () => copyAsCurl().catch((error) => report(error.message)));
on($("key"), "change", () => prepare(listModels));
on($("model"), "change", () => prepare(describeModel));
on($("sides"), "change", draw);
on($("modes"), "change", draw);
on($("lens-settings"), "change", () => current().reread());
on($("workspace"), "change", () => setEdits(edits));
on($("edit-form"), "change", ({ target }) => target.name === "kind" && fitToEditKind());
on($("prompt"), "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
on(document, "keydown", ({ key }) => key === "Escape" && !$("curl").open && stop());
on(document, "visibilitychange", keep);
on(window, "beforeunload", (event) => keep() || event.preventDefault()); // which makes the browser ask

restoreForms(saved.forms ?? {});
setAttached(saved.images ?? []);
acceptImages(prepare);
fitToEditKind();
showEdits();
setPins(pins);
prepare(async () => {
  await listModels();
  if (current().last?.settings.model === $("model").value) current().reread(); // its columns were not kept
});
