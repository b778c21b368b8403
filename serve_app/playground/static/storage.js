// What outlives a reload. It is kept for this tab alone, so no prompt stays on the disk once that is closed.
//
// Session storage holds only about 5 MB, and IndexedDB would outlive the tab. So files go into the state of the tab's
// history, each under a random name, and all else into session storage.

import { picturePart } from "./attachments.js";

const KEY = "gemma-serve playground 2", FIRST_KEY = "gemma-serve playground 1";

let names = new Map(Object.entries(history.state ?? {}).map(([name, url]) => [url, name])); // of the files that are kept

export function load() {
  const withFiles = (_, value) => (value?.keptFile ? (history.state?.[value.keptFile] ?? "") : value);
  const read = (key) => attempt(() => JSON.parse(sessionStorage.getItem(key), withFiles));
  const first = read(FIRST_KEY);
  return read(KEY) ?? (first ? fromFirstFormat(first) : {});
}

/** Whether all of it was kept. Call it whenever files come or go: while a page unloads, its history is fixed. */
export function save(state) {
  const used = new Map();
  const text = JSON.stringify(state, (_, value) => {
    if (typeof value !== "string" || !/^data:[^,]{0,100};base64,/.test(value)) return value;
    if (!used.has(value)) used.set(value, names.get(value) ?? crypto.getRandomValues(new Uint32Array(2)).join());
    return { keptFile: used.get(value) };
  });
  const keptText = attempt(() => {
    for (const key of [KEY, FIRST_KEY]) sessionStorage.removeItem(key); // better nothing than a chat that was cleared
    sessionStorage.setItem(KEY, text);
    return true;
  });
  return Boolean(keepFiles(used) && keptText);
}

function keepFiles(used) {
  if (used.size === names.size && [...used.keys()].every((url) => names.has(url))) return true;
  return attempt(() => {
    history.replaceState(Object.fromEntries([...used].map(([url, name]) => [name, url])), "");
    names = used;
    return true;
  });
}

/** Format 1 had one draft and one set of pins and edits for both modes, and a turn for each result of a tool. */
function fromFirstFormat({ conversations, pins, edits, forms, images, model }) {
  const draft = { text: forms.prompt, files: images.map(picturePart), results: [] };
  const shown = { draft, pins, edits, workspace: forms.workspace };
  const messages = [];
  const turns = conversations.chat.flatMap(({ message, ...turn }) => {
    messages.push(message);
    return turn.plain ? [{ ...turn, messages: messages.splice(0) }] : [];
  });
  draft.results = messages.map(({ content }) => content);
  const chat = { turns, ...(forms.chat && shown) };
  const completion = { turns: conversations.completion, ...(forms.completion && shown) };
  return { conversations: { chat, completion }, forms, model };
}

function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}
