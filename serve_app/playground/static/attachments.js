// Pictures, PDFs and recordings, as the parts of a message that carry them.

import { element } from "./dom.js";

const PICTURES = ["image/jpeg", "image/png", "image/gif", "image/webp"];
const PDF = "application/pdf";
const RECORDING = /^audio\/|^video\/(webm|mp4|ogg)$/; // a browser goes by the suffix, which sound shares with video
const MOST_MIB = 24; // in base64, that is all that a request may have

export const ACCEPTED = [...PICTURES, PDF, "audio/*", ".webm"].join();

export const picturePart = (url) => ({ type: "image_url", image_url: { url } });

export async function readAttachment(file) {
  const { name: filename, type, size } = file;
  if (!PICTURES.includes(type) && type !== PDF && !RECORDING.test(type)) {
    throw new Error(`${filename} is not a PDF, a recording, or a JPEG, PNG, GIF or WebP image.`);
  }
  if (size > MOST_MIB * 2 ** 20) throw new Error(`${filename} is too large: a chat can carry ${MOST_MIB} MiB of files.`);
  const url = await asDataUrl(file);
  if (type === PDF) return { type: "file", file: { filename, file_data: url } };
  return PICTURES.includes(type) ? picturePart(url) : { type: "input_audio", input_audio: { filename, data: url } };
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

export const nameOf = (part) => part[part.type].filename ?? "image";

export function preview(part) {
  if (part.image_url?.url) return element("img", { src: part.image_url.url, alt: "An attached image", class: "thumbnail" });
  return element("span", { class: "file" }, nameOf(part));
}

/** A message's content. Plain text stays a string, as most clients would send it. */
export function contentOf({ text, files }) {
  if (!files.length) return text;
  const isSound = (part) => part.type === "input_audio"; // Gemma was trained with sound after the text, and images before
  return [...files.filter((part) => !isSound(part)), { type: "text", text }, ...files.filter(isSound)];
}

export function splitContent(content) {
  if (typeof content === "string") return { text: content, files: [] };
  return { text: content.find((part) => part.type === "text").text, files: content.filter((part) => part.type !== "text") };
}

/** The message as it is sent. The detail `none` is for PDFs alone. */
export function withDetail(message, detail) {
  if (typeof message.content === "string") return message;
  const content = message.content.map((part) => {
    if (part.type === "text") return part;
    const fields = part[part.type];
    if (!(fields.url ?? fields.file_data ?? fields.data)) {
      throw new Error(`The browser did not keep an attachment (${nameOf(part)}). Remove its question, or press Clear.`);
    }
    const applies = part.type === "file" || (part.type === "image_url" && detail !== "none");
    return applies ? { ...part, [part.type]: { ...fields, detail } } : part;
  });
  return { ...message, content };
}
