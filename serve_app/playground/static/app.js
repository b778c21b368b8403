// The conversation, its pins and its edits, and what each control does to them.

import { asCurl, get } from "./api.js";
import { showDetails } from "./details.js";
import { $, element, pinColour, visible } from "./dom.js";
import { Heatmap } from "./heatmap.js";
import { Reply, describeEdit } from "./reply.js";
import { chosen, fitToEditKind, fitToModel, readEdit, readLens, readSampling } from "./settings.js";

let turns = []; // each is { plain, edited, cards }; a chat goes on from the plain replies
let pins = [];
let edits = [];
let band = [];
let queue = Promise.resolve();
let stopper = new AbortController();
let queued = 0;

const heatmap = new Heatmap($("heatmap"), {
  onPin: pin,
  onSelect: () => showDetails(shownReply().columns, heatmap.selected, pins, pin),
});

// Work

/** Runs one thing after another, so that a word can be pinned while a reply is still coming. */
function enqueue(work, undo = () => {}) {
  const { signal } = stopper;
  countWork(+1);
  report("");
  queue = queue
    .then(() => signal.aborted || work(signal))
    .catch((error) => {
      if (signal.aborted) return;
      undo();
      report(error.message);
    })
    .finally(() => countWork(-1));
}

function countWork(change) {
  queued += change;
  const stopHadFocus = document.activeElement === $("stop");
  $("send").disabled = queued > 0;
  $("stop").disabled = queued === 0;
  if (stopHadFocus && !queued) $("prompt").focus();
  draw();
}

/** Like Promise.all, but it fails only once nothing is running. */
async function together(promises) {
  const failed = (await Promise.allSettled(promises)).find(({ status }) => status === "rejected");
  if (failed) throw failed.reason;
}

function stop() {
  stopper.abort();
  stopper = new AbortController();
}

function report(problem) {
  $("problem").textContent = problem;
  $("problem").hidden = !problem;
  if (problem) $("problem").scrollIntoView({ block: "nearest" });
}

// The conversation

const repliesOf = (turn) => [turn?.plain, turn?.edited].filter(Boolean);
const shownReply = () => turns.at(-1)?.[chosen("side")] ?? turns.at(-1)?.plain;

function nextBody() {
  const text = $("prompt").value;
  if (chosen("mode") === "completion") return { ...readSampling(), prompt: text };
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const history = turns.flatMap(({ plain }) => [plain.body.messages.at(-1), { role: "assistant", content: plain.text }]);
  return { ...readSampling(), messages: [...system, ...history, { role: "user", content: text }] };
}

function send() {
  if (queued || !$("sampling").reportValidity()) return;
  const body = nextBody();
  const question = body.messages?.at(-1).content;
  if (!question) clear();
  const plain = new Reply(body);
  const turn = { plain, cards: element("div", { class: "replies" }, plain.card) };
  const bubble = question ? [element("p", { class: "question" }, question)] : [];
  const node = element("div", { class: "turn" }, ...bubble, turn.cards);
  turns.push(turn);
  renewEdited(turn);
  $("transcript").append(node);
  $("transcript").scrollTop = $("transcript").scrollHeight;
  if (question) $("prompt").value = "";
  heatmap.selected = { x: 0, y: Infinity };

  const write = (signal) => together(repliesOf(turn).map((reply) => reply.write(readLens(pins), signal, draw)));
  enqueue(write, () => {
    if (plain.tokens) return;
    turns = turns.filter((other) => other !== turn);
    node.remove();
    $("prompt").value ||= question ?? "";
  });
}

function renewEdited(turn) {
  turn.edited?.card.remove();
  turn.edited = edits.length ? new Reply({ ...turn.plain.body, interventions: edits }) : undefined;
  if (turn.edited) turn.cards.append(turn.edited.card);
}

function clear() {
  stop();
  turns = [];
  $("transcript").replaceChildren();
  draw();
}

async function copyAsCurl() {
  const body = $("prompt").value || !turns.length ? nextBody() : turns.at(-1).plain.body;
  $("curl-text").value = asCurl({ ...body, lens: readLens(pins), ...(edits.length && { interventions: edits }) });
  // Browsers keep the clipboard from pages that come over plain HTTP from another machine.
  const copied = await navigator.clipboard?.writeText($("curl-text").value).then(() => true, () => false);
  $("curl-title").textContent = copied ? "Copied to the clipboard" : "Copy this command";
  $("curl").showModal();
  $("curl-text").select();
}

// Pins and edits

function reread(undo) {
  const read = (signal) => together(repliesOf(turns.at(-1)).map((reply) => reply.reread(readLens(pins), signal, draw)));
  enqueue(read, undo);
}

function pin(token) {
  const word = token.trim() || token;
  if (pins.includes(word)) return;
  setPins([...pins, word]);
  reread(() => setPins(pins.filter((other) => other !== word)));
}

function setPins(words) {
  pins = words;
  showChips($("pins"), pins, visible, setPins, $("pin-word"));
  [...$("pins").children].forEach((chip, index) => chip.style.setProperty("--colour", pinColour(index)));
  draw();
}

function setEdits(changed) {
  const before = edits;
  const show = (list) => showChips($("edits"), (edits = list), describeEdit, setEdits, $("edit-form").elements.alpha);
  const turn = turns.at(-1);
  show(changed);
  if (!turn) return;
  enqueue(
    (signal) => {
      renewEdited(turn);
      return turn.edited?.write(readLens(pins), signal, draw);
    },
    () => {
      show(before);
      turn.edited?.card.remove();
      turn.edited = undefined;
    },
  );
}

/** Each chip is a button that removes its item, and hands the focus on. */
function showChips(parent, items, label, onChange, heir) {
  const chips = items.map((item) => {
    const click = () => {
      onChange(items.filter((other) => other !== item));
      heir.focus();
    };
    return element("button", { type: "button", class: "chip", "aria-label": `Remove ${label(item)}`, click }, label(item));
  });
  parent.replaceChildren(...chips);
}

function draw() {
  const reply = shownReply() ?? { columns: [] };
  const { scrollTop, scrollHeight, clientHeight } = $("transcript");
  if (queued && scrollHeight - scrollTop - clientHeight < 80) $("transcript").scrollTop = scrollHeight;
  $("lens").hidden = !reply.columns.length && !turns.at(-1)?.plain.columns.length;
  $("sides").hidden = !turns.at(-1)?.edited;
  heatmap.show(reply, band, pins);
}

// Models

function listModels() {
  enqueue(async () => {
    const { data } = await get("v1/models");
    const current = $("model").value;
    $("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === current)));
    await describeModel();
  });
}

async function describeModel() {
  const facts = await get(`v1/lens?${new URLSearchParams({ model: $("model").value })}`);
  band = facts.band ?? [];
  fitToModel(facts);
}

// Controls

const on = (target, event, action) => target.addEventListener(event, action);
const onSubmit = (id, action) => on($(id), "submit", (event) => (event.preventDefault(), action()));

onSubmit("composer", send);
onSubmit("pin-form", () => (pin($("pin-word").value), $("pin-form").reset()));
onSubmit("edit-form", () => setEdits([...edits, readEdit()]));
onSubmit("lens-settings", () => {});
on($("stop"), "click", stop);
on($("clear"), "click", clear);
on($("copy"), "click", copyAsCurl);
on($("key"), "change", listModels);
on($("sides"), "change", draw);
on($("lens-settings"), "change", () => reread());
on($("edit-form"), "change", ({ target }) => target.name === "kind" && fitToEditKind());
on($("model"), "change", () => {
  clear();
  setPins([]);
  setEdits([]);
  enqueue(describeModel);
});
on(document.querySelector("header .switch"), "change", () => {
  clear();
  $("system-field").hidden = chosen("mode") !== "chat";
});
on($("prompt"), "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
on(document, "keydown", ({ key }) => key === "Escape" && !$("curl").open && stop());

fitToEditKind();
listModels();
