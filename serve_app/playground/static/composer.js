// Where a question is written: its text and files, or the results of a reply's calls. It shows one conversation's draft.

import { ACCEPTED, contentOf, nameOf, preview, readAttachment, splitContent } from "./attachments.js";
import { $, element, on, showChips } from "./dom.js";

export class Composer {
  reading = Promise.resolve(); // of the files that have been handed over
  #draft;
  #isChat;
  #shown = {}; // the files and calls that have nodes

  /** `onChange` is called when files come or go. */
  constructor({ onChange, onFailure }) {
    Object.assign(this, { onChange, onFailure });
    on($("prompt"), "input", () => (this.#draft.text = $("prompt").value));
    on($("prompt"), "keydown", submitOnEnter);
    on($("results"), "keydown", submitOnEnter);
    this.#acceptFiles();
  }

  show({ draft, openCalls }, isChat) {
    [this.#draft, this.#isChat] = [draft, isChat];
    if ($("prompt").value !== draft.text) $("prompt").value = draft.text;
    $("prompt").required = !draft.files.length;
    $("attach").hidden = !isChat;
    $("results").hidden = !openCalls.length;
    if (this.#shown.files !== draft.files) this.#showFiles(draft);
    if (this.#shown.calls !== openCalls || this.#shown.results !== draft.results) this.#showCalls(draft, openCalls);
    this.#shown = { files: draft.files, results: draft.results, calls: openCalls };
  }

  #showFiles(draft) {
    const onRemove = (files) => {
      draft.files = files;
      this.onChange();
    };
    const name = (part, index) => (part.image_url ? `image ${index + 1}` : nameOf(part));
    showChips($("attached"), draft.files, { name, content: preview, onRemove, heir: $("prompt") });
  }

  #showCalls({ results }, calls) {
    const fields = calls.map(({ function: { name, arguments: given } }, index) => {
      const input = ({ target }) => (results[index] = target.value);
      const box = element("textarea", { rows: 1, required: "", input }, results[index] ?? "");
      return element("label", { class: "wide" }, `Result of ${name}(${given})`, box);
    });
    $("result-fields").replaceChildren(...fields);
  }

  #acceptFiles() {
    $("files").accept = ACCEPTED;
    on($("attach"), "click", () => $("files").click());
    on($("files"), "change", ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    });
    on($("prompt"), "paste", (event) => {
      // Cells from a spreadsheet come as a picture too, but the text is what is meant.
      if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/plain")) return;
      event.preventDefault();
      this.#attach([...event.clipboardData.files]);
    });
    on(document, "dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    on(document, "drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#attach([...event.dataTransfer.files]);
    });
  }

  #attach(files) {
    if (!this.#isChat) return this.onFailure(new Error("Files can go only into a chat."));
    const draft = this.#draft;
    const add = async () => {
      const parts = await Promise.all(files.map(readAttachment));
      draft.files = [...draft.files, ...parts];
      this.onChange();
    };
    this.reading = this.reading.then(add).catch(this.onFailure);
  }
}

function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.target.type !== "textarea") return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export const questionOf = (draft, isChat) => (isChat ? { messages: [{ role: "user", content: contentOf(draft) }] } : { prompt: draft.text });

export function resultsOf({ draft, openCalls }) {
  return { messages: openCalls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: draft.results[index] })) };
}

/** Puts a turn's question back into a draft, before whatever has been typed since. */
export function restoreDraft(draft, { messages, prompt }) {
  if (messages?.[0].role === "tool") return void (draft.results = messages.map(({ content }) => content));
  const { text, files } = splitContent(prompt ?? messages[0].content);
  draft.text = [...new Set([text, draft.text])].filter(Boolean).join("\n");
  draft.files = [...files, ...draft.files];
}
