// The images that will go with the next message: attached, pasted or dropped.

import { $, element } from "./dom.js";

let urls = [];

export const attached = () => urls;

export function setAttached(changed) {
  urls = changed;
  const buttons = urls.map((url, index) => {
    const click = () => {
      setAttached(urls.toSpliced(index, 1));
      $("prompt").focus();
    };
    return element("button", { type: "button", class: "chip", "aria-label": `Remove image ${index + 1}`, click }, thumbnail(url));
  });
  $("attached").replaceChildren(...buttons);
  $("prompt").required = !urls.length;
}

export const thumbnail = (url) => element("img", { src: url, alt: "An attached image", class: "thumbnail" });

/** A message's content. Plain text stays a string, as most clients would send it. */
export function contentOf(text) {
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return images.length ? [...images, { type: "text", text }] : text;
}

export function partsOf(content) {
  if (typeof content === "string") return { text: content, images: [] };
  return { text: content.at(-1).text, images: content.slice(0, -1).map((part) => part.image_url.url) };
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** `prepare` runs the reading, so that Send waits for it, and reports what goes wrong. */
export function acceptImages(prepare) {
  const attach = (list) => {
    const files = [...list];
    prepare(async () => {
      if ($("attach").hidden) throw new Error("Images can go only into a chat with a model that sees.");
      const other = files.find(({ type }) => !$("files").accept.split(",").includes(type));
      if (other) throw new Error(`${other.name} is not a JPEG, PNG, GIF or WebP image.`);
      const added = await Promise.all(files.map(read));
      setAttached([...urls, ...added]);
    });
  };
  $("attach").addEventListener("click", () => $("files").click());
  $("files").addEventListener("change", ({ target }) => {
    attach(target.files);
    target.value = "";
  });
  $("prompt").addEventListener("paste", (event) => {
    // Cells from a spreadsheet come as a picture too, but the text is what is meant.
    if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/plain")) return;
    event.preventDefault();
    attach(event.clipboardData.files);
  });
  document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  });
}
