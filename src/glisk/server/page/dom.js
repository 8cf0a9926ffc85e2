// Builds elements. Strings become text nodes, so nothing that passes through here can run as HTML.

export const $ = (selector) => document.querySelector(selector);

// Children that are false, null or empty are left out.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

// Returns a time like 3:07 or 1:03:07.
export function clock(seconds) {
  return new Date(seconds * 1000).toISOString().slice(11, 19).replace(/^0(0:0?)?/, "");
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers give no `clipboard` to a page that another machine serves without HTTPS.
  const holder = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(holder);
  holder.select();
  document.execCommand("copy");
  holder.remove();
}

export function copyButton(text) {
  const made = button("Copy", null, { className: "copy" });
  made.onclick = async () => {
    await copy(text);
    made.textContent = "Copied";
  };
  made.onblur = () => (made.textContent = "Copy");
  return made;
}

export const stemOf = (file) => file.name.replace(/\.\w+$/, "");

// Saves a text or a file under a name.
export function downloadButton(label, name, content) {
  return button(label, () => {
    const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

// Replaces what the element holds, and frees the files that it showed.
export function refill(parent, ...children) {
  for (const { src } of parent.querySelectorAll("[src^='blob:']")) URL.revokeObjectURL(src);
  parent.replaceChildren(...children);
}

export function scrollToEnd() {
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
}

// Keeps the newest text in view, unless the reader has scrolled up.
export function following(change) {
  const view = $("#scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 80;
  change();
  if (atEnd) scrollToEnd();
}
