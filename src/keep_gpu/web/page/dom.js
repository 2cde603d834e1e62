// Build elements and bring the page up to date. Nothing here parses markup, so text stays text.

/** An element. Children may be nested in arrays, and those that are null or false are left out. */
export function el(tagAndClasses, attributes = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) set(element, name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Somebody's own words, with control characters spelt out and no effect on their neighbours. */
export function words(text, classes = "") {
  const unsafe = /[\p{Cc}\p{Zl}\p{Zp}\u202a-\u202e\u2066-\u2069]/gu;
  const spelt = (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`;
  return el(`bdi${classes}`, {}, text.replace(/[\t\r\n]/g, " ").replace(unsafe, spelt));
}

/** Make `parent` hold these children. Elements are reused, so focus and selections survive. */
export function update(parent, ...children) {
  patchChildren(parent, el("div", {}, children));
}

export function say(element, text) {
  update(element, text);
  element.hidden = !text;
}

function patchChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, place) => {
    const present = old.childNodes[place];
    if (!present) old.append(node);
    else if (present.nodeName !== node.nodeName) present.replaceWith(node);
    else if (!present.isEqualNode(node)) patch(present, node);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) set(old, name, value);
  patchChildren(old, fresh);
}

function set(element, name, value) {
  // The content security policy forbids the style attribute, but not the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
