// Every node is made here, and a string only ever becomes a text node or an attribute's value.

export const $ = (id) => document.getElementById(id);

export function element(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(node, children) {
  for (const old of [...node.children]) if (!children.includes(old)) old.remove();
  children.forEach((child, index) => node.children[index] === child || node.insertBefore(child, node.children[index]));
}

export const isPartOfCharacter = (token) => token.startsWith("bytes:");

/** A token, with the white space that would be invisible made visible. */
export function visible(token) {
  if (isPartOfCharacter(token)) return "(part)";
  const shown = token.replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return shown.trim() || "·".repeat(shown.length);
}

export const pinColour = (index) => `var(--pin-${index % 6})`;
