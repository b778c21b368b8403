// The conversation, its pins and its edits, and what each control does to them.

import { asCurl, check, get } from "./api.js";
import { showDetails } from "./details.js";
import { $, element, pinColour, visible } from "./dom.js";
import { Heatmap } from "./heatmap.js";
import { acceptImages, attached, contentOf, setAttached, thumbnail } from "./images.js";
import { Reply, describeEdit } from "./reply.js";
import { chosen, fitToEditKind, fitToModel, readEdit, readLens, readSampling } from "./settings.js";

let turns = []; // each is { plain, edited, cards }; a chat goes on from the plain replies
let pins = [];
let edits = [];
let band; // known once a model has been described
let seeing = []; // the models that take images
let queue = Promise.resolve();
let stopper = new AbortController();
let queued = 0;
let setUp = Promise.resolve(); // finding the models, and checking pins and edits

const heatmap = new Heatmap($("heatmap"), {
  onPin: pin,
  onSelect: () => showDetails(shownReply().columns, heatmap.selected, pins, pin),
});

// Work

/** Runs one thing after another, so that a word can be pinned while a reply is still coming. */
function enqueue(work) {
  const { signal } = stopper;
  countWork(+1);
  report("");
  queue = queue
    .then(() => signal.aborted || work(signal))
    .catch((error) => signal.aborted || report(error.message))
    .finally(() => countWork(-1));
}

/** The same for short calls, which Stop does not cancel and a reply does not hold up. */
function prepare(work) {
  report("");
  setUp = setUp.then(work).catch((error) => report(error.message));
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
  return { ...readSampling(), messages: [...system, ...history, { role: "user", content: contentOf(text) }] };
}

async function send() {
  await setUp;
  if (queued || !($("prompt").value || attached().length) || !$("sampling").reportValidity()) return;
  const [body, question, images] = [nextBody(), $("prompt").value, attached()];
  if (!body.messages) clear();
  const plain = new Reply(body);
  const turn = { plain, cards: element("div", { class: "replies" }, plain.card) };
  const bubble = body.messages ? [element("p", { class: "question" }, ...images.map(thumbnail), question)] : [];
  const node = element("div", { class: "turn" }, ...bubble, turn.cards);
  turns.push(turn);
  renewEdited(turn);
  $("transcript").append(node);
  $("transcript").scrollTop = $("transcript").scrollHeight;
  if (body.messages) $("prompt").value = "";
  setAttached([]);
  heatmap.forgetSelection();

  enqueue(async (signal) => {
    try {
      await together(repliesOf(turn).map((reply) => reply.write(readLens(pins), signal, draw)));
    } catch (error) {
      if (!plain.tokens && turns.includes(turn)) {
        turns.pop();
        node.remove();
        $("prompt").value ||= question;
        setAttached([...images, ...attached()]);
      }
      throw error;
    }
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
  const last = turns.at(-1)?.plain.body;
  const body = last && ["", last.prompt].includes($("prompt").value) ? last : nextBody();
  $("curl-text").value = asCurl({ ...body, lens: readLens(pins), ...(edits.length && { interventions: edits }) });
  // Browsers keep the clipboard from pages that come over plain HTTP from another machine.
  const copied = await navigator.clipboard?.writeText($("curl-text").value).then(() => true, () => false);
  $("curl-title").textContent = copied ? "Copied to the clipboard" : "Copy this command";
  $("curl").showModal();
  $("curl-text").select();
}

// Pins and edits

function reread() {
  enqueue((signal) => together(repliesOf(turns.at(-1)).map((reply) => reply.reread(readLens(pins), signal, draw))));
}

function pin(token) {
  if (token.startsWith("bytes:")) return; // part of a character has no spelling to pin
  const word = token.trim() || token;
  prepare(async () => {
    if (!pins.includes(word)) {
      await check({ lens: { type: "logit", layers: [0], pinned: [...pins, word] } });
      setPins([...pins, word]);
    }
    const isRanked = ({ columns }) => columns.every(({ layers }) => Object.hasOwn(layers[0].pinned, word));
    if (!repliesOf(turns.at(-1)).every(isRanked)) reread();
  });
}

function addEdit(edit) {
  prepare(async () => {
    await check({ interventions: [...edits, edit] });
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
  showChips($("edits"), edits, describeEdit, setEdits, $("edit-form").elements.alpha);
  const turn = turns.at(-1);
  if (!turn) return;
  renewEdited(turn);
  const { edited } = turn;
  enqueue((signal) => turn.edited === edited && edited?.write(readLens(pins), signal, draw));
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
  heatmap.show(reply, band ?? [], pins);
}

// Models

async function listModels() {
  const data = (await get("v1/models")).data.filter((model) => !model.dimensions); // which only embed
  seeing = data.filter((model) => model.input_modalities?.includes("image")).map(({ id }) => id);
  if (band) return; // only the key has changed
  $("model").replaceChildren(...data.map(({ id }) => new Option(id)));
  await describeModel();
}

function offerImages() {
  $("attach").hidden = chosen("mode") !== "chat" || !seeing.includes($("model").value);
  if ($("attach").hidden) setAttached([]);
}

async function describeModel() {
  offerImages();
  const facts = await get(`v1/lens?${new URLSearchParams({ model: $("model").value })}`);
  band = facts.band ?? [];
  fitToModel(facts);
}

// Controls

const on = (target, event, action) => target.addEventListener(event, action);
const onSubmit = (id, action) => on($(id), "submit", (event) => (event.preventDefault(), action()));

onSubmit("composer", send);
onSubmit("pin-form", () => (pin($("pin-word").value), $("pin-form").reset()));
onSubmit("edit-form", () => addEdit(readEdit()));
onSubmit("lens-settings", () => {});
on($("stop"), "click", stop);
on($("clear"), "click", clear);
on($("copy"), "click", copyAsCurl);
on($("key"), "change", () => prepare(listModels));
on($("sides"), "change", draw);
on($("lens-settings"), "change", reread);
on($("edit-form"), "change", ({ target }) => target.name === "kind" && fitToEditKind());
on($("model"), "change", () => {
  clear();
  setPins([]);
  setEdits([]);
  prepare(describeModel);
});
on(document.querySelector("header .switch"), "change", () => {
  clear();
  $("system-field").hidden = chosen("mode") !== "chat";
  offerImages();
});
on($("prompt"), "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
on(document, "keydown", ({ key }) => key === "Escape" && !$("curl").open && stop());

acceptImages(prepare);
fitToEditKind();
prepare(listModels);
