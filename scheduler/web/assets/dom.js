// Building elements. Text only ever becomes text nodes, so nothing that a user names is markup.

// h("a.button", { href }, "text", ...). A property that starts with "on" is a handler.
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  for (const part of parts.flat(Infinity)) {
    if (part == null || part === false || part === "") continue;
    if (part instanceof Node || typeof part !== "object") element.append(part);
    else for (const [name, value] of Object.entries(part)) set(element, name, value);
  }
  return element;
}

function set(element, name, value) {
  if (name.startsWith("on")) element[name] = value;
  else if (name === "style") element.style.cssText = value;
  else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
}

// Changes only what differs, so that a refresh keeps the selection, the focus and the scroll.
export function render(parent, ...parts) {
  patchChildren(parent, h("", ...parts));
}

function patchChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, index) => {
    const present = old.childNodes[index];
    if (!present) old.append(node);
    else if (present.nodeName !== node.nodeName) present.replaceWith(node);
    else if (node.nodeType === Node.ELEMENT_NODE) patch(present, node);
    else if (present.data !== node.data) present.data = node.data;
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function patch(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes)
    if (old.getAttribute(name) !== value) set(old, name, value);
  old.onclick = fresh.onclick;
  patchChildren(old, fresh);
}

export const badge = (state) => h(`span.badge.${state}`, state);

export function bar(fraction, kind = "") {
  const percent = 100 * Math.min(Math.max(fraction || 0, 0), 1);
  return h("span.bar", h("span", { class: kind, style: `width: ${percent.toFixed(1)}%` }));
}

export const tile = (label, value, detail) =>
  h(".tile", h(".label", label), h(".value", value), h(".detail", detail));

export const card = (title, ...body) => h("section.card", h("h2", title), ...body);

// Each column is [title, cell(row), class].
export function table(columns, rows, whenEmpty) {
  if (rows.length === 0) return h("p.empty", whenEmpty);
  const head = columns.map(([title, , kind]) => h("th", { class: kind }, title));
  const body = rows.map((row) => h("tr", columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)))));
  return h(".scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}
