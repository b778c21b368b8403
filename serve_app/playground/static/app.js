// What each control does to the conversations.

import { asCurl } from "./api.js";
import { Composer, questionOf, restoreDraft, resultsOf } from "./composer.js";
import { Conversation, repliesOf } from "./conversation.js";
import { showDetails } from "./details.js";
import { $, copy, ignoreSecondClicks, on } from "./dom.js";
import { Heatmap } from "./heatmap.js";
import { describe, forgetModels, listModels } from "./models.js";
import { Probes } from "./probes.js";
import { chosen, fitToEditKind, fitToModel, readEdit, readForms, readLens, readSettings, restoreForms } from "./settings.js";
import { load, save } from "./storage.js";
import { Transcript } from "./transcript.js";

const saved = load();
const bands = new Map(); // by model
let frame;
const onFailure = (error) => report(error.message);
const hooks = { describe: describeModel, readLens, onChange: drawSoon, onFailure };
const conversations = {
  chat: new Conversation(saved.conversations?.chat, hooks),
  completion: new Conversation(saved.conversations?.completion, hooks),
};

const isChat = () => chosen("mode") === "chat";
const current = () => conversations[chosen("mode")];
const shownReply = () => current().last?.[chosen("side")] ?? current().last?.plain;
const keep = () => save({ conversations, forms: readForms(), model: $("model").value || saved.model });

/** What the user does clears the last problem, may report another, and is shown and kept. */
const action = (work) => async (...given) => {
  report("");
  try {
    await work(...given);
  } catch (error) {
    onFailure(error);
  }
  draw();
  keep();
};

const composer = new Composer({ onChange: action(() => {}), onFailure });
const probes = new Probes({ onChange: action(({ pins }) => pins || showNewest()), onFailure });
const pin = (token) => probes.pin(token);
const heatmap = new Heatmap($("heatmap"), {
  onPin: pin,
  onSelect: (columns, selected) => showDetails(columns, selected, current().pins, pin),
});
const transcript = new Transcript($("transcript"), {
  onRunAgain: action(runAgain),
  onEdit: action(takeBack),
  onRemove: action((turn) => current().remove([turn])),
});

function report(problem) {
  $("problem").textContent = problem;
  $("problem").hidden = !problem;
  if (problem) $("problem").scrollIntoView({ block: "nearest" });
}

/** Chunks can come faster than a large heat map is laid out. */
function drawSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

function draw() {
  const conversation = current(), { last, pins } = conversation;
  const isRunning = Object.values(conversations).some((each) => each.isRunning);
  if (!isRunning && document.activeElement === $("stop")) $("prompt").focus();
  $("send").disabled = !conversation.canSend;
  $("stop").disabled = !isRunning;
  $("chat-fields").hidden = !isChat();
  $("lens").hidden = !pins.length && !repliesOf(last).some(({ columns }) => columns.length);
  $("sides").hidden = !last?.edited;
  $("details").hidden = !shownReply()?.columns.length;
  composer.show(conversation, isChat());
  probes.show(conversation);
  transcript.show(conversation.turns);
  heatmap.show(shownReply() ?? { columns: [] }, bands.get(last?.settings.model) ?? [], pins);
}

// The conversation

/** The mode, the text and the settings are those of this moment, however long the model takes to load. */
async function sendQuestion() {
  const [conversation, inChat] = [current(), isChat()], { draft } = conversation, { text } = draft;
  if (!$("sampling").reportValidity()) return;
  const settings = readSettings();
  await composer.reading;
  if (!conversation.canSend) return;
  if (inChat) draft.text = ""; // a completion's prompt stays, to be tried in other words
  conversation.send(questionOf({ text, files: draft.files }, inChat), settings);
  draft.files = [];
  heatmap.forgetSelection();
  showNewest();
}

function sendResults() {
  if (!$("sampling").reportValidity()) return;
  current().send(resultsOf(current()), readSettings());
  current().draft.results = [];
  $("prompt").focus();
  showNewest();
}

function runAgain() {
  if (!$("sampling").reportValidity()) return;
  current().runAgain(readSettings());
  showNewest();
}

function showNewest() {
  transcript.follow();
  $("transcript").scrollIntoView({ block: "nearest" });
}

function takeBack(turn) {
  restoreDraft(current().draft, turn);
  current().remove([turn]);
  $("prompt").focus();
}

function stop() {
  for (const each of Object.values(conversations)) each.stop();
}

function clear() {
  if (current().last && confirm("Erase this conversation?")) current().remove(current().turns);
}

/** Of the draft, or else of the last question, with its seed unless another is typed. The lens is this page's own affair. */
function copyAsCurl() {
  const conversation = current(), { last, draft } = conversation;
  const isSent = last && ["", last.prompt].includes(draft.text) && !draft.files.length;
  const settings = readSettings(isSent ? last.settings.seed : undefined);
  const body = conversation.bodyOf(isSent ? last : questionOf(draft, isChat()), settings);
  $("curl-text").textContent = asCurl({ ...body, ...(!$("edit-form").hidden && conversation.editFields()) });
  $("curl").showModal();
  $("curl-title").textContent = copy($("curl-text")) ? "Copied to the clipboard" : "Copy this command";
}

// Models

async function describeModel(model) {
  const facts = await describe(model);
  bands.set(facts.model, facts.band);
  if (facts.model === $("model").value) fitToModel(facts);
  return facts;
}

async function findModels() {
  forgetModels();
  await listModels(saved.model);
  await describeModel($("model").value);
  current().followControls(); // no reply's columns are kept over a reload
}

// Controls

function onSubmit(id, work) {
  on($(id), "submit", (event) => {
    event.preventDefault();
    work();
  });
}

onSubmit("composer", action(sendQuestion));
onSubmit("results", action(sendResults));
onSubmit("pin-form", () => pin($("pin-word").value));
onSubmit("edit-form", () => probes.addEdit(readEdit()));
onSubmit("lens-settings", () => {});
on($("stop"), "click", stop);
on($("clear"), "click", action(clear));
on($("copy"), "click", action(copyAsCurl));
on($("key"), "change", action(findModels));
on($("model"), "change", action(findModels));
on($("sides"), "change", draw);
on($("modes"), "change", action(() => (showNewest(), current().followControls())));
on($("lens-settings"), "change", action(() => current().followControls()));
on($("workspace"), "input", ({ target }) => probes.setWorkspace(target.value));
on($("edit-form"), "change", ({ target }) => target.name === "kind" && fitToEditKind());
on(document, "keydown", ({ key }) => key === "Escape" && !$("curl").open && stop());
on(document, "visibilitychange", keep);
on(window, "beforeunload", (event) => keep() || event.preventDefault()); // which makes the browser ask
ignoreSecondClicks();

restoreForms(saved.forms ?? {});
fitToEditKind();
draw();
action(findModels)();
