// A file in a question: { file, pages }, where `pages` is a choice like 2-5,9, or empty for all.
import { measure } from "./api.js";
import { button, count, element, following } from "./dom.js";
import { modelFor } from "./models.js";

const measures = new WeakMap(); // By file: { model, size }.

// Returns a promise of { pages, tokens } for a document, and of null for another file. One that
// cannot be measured also gives null, and the server says why when it is sent.
function measured(file) {
  if (!/\.(pdf|tiff?)$/i.test(file.name)) return Promise.resolve(null);
  const model = modelFor("chat").name;
  if (measures.get(file)?.model !== model) measures.set(file, { model, size: measure(file, model).catch(() => void measures.delete(file)) });
  return measures.get(file).size;
}

// Returns a file whose content the browser holds, so that it may be moved on disk. One that cannot
// be read stays as it is, and that is said when it is sent.
export async function copyOf(file) {
  const content = await file.arrayBuffer().catch(() => null);
  return content ? new File([content], file.name, { type: file.type }) : file;
}

const pagesThatFit = ({ tokens }) => Math.floor(modelFor("chat").context / tokens);

// Returns why a document needs a choice of pages, or null if it does not.
export async function whyTooLong({ file, pages }) {
  const size = pages.trim() ? null : await measured(file);
  const limit = size && pagesThatFit(size);
  if (!limit || size.pages <= limit) return null;
  return `${file.name} has ${size.pages} pages, and this model can read about ${limit} at once. Choose some, like 1-${limit}.`;
}

// Returns an element that shows the file, or null if there is none. `instead` replaces one that cannot decode it.
function preview(file, instead) {
  const tag = { image: "img", video: "video", audio: "audio" }[file.type.split("/")[0]];
  if (!tag) return null;
  const shown = element(tag, { src: URL.createObjectURL(file), alt: "", preload: "metadata" });
  shown.onerror = () => {
    URL.revokeObjectURL(shown.src);
    shown.replaceWith(instead);
  };
  return shown;
}

// Returns the file as a question that was sent shows it.
export function sentFile({ file, pages }) {
  const name = element("span", { className: "name" }, file.name, pages && `, pages ${pages}`);
  const shown = preview(file, name);
  if (!shown) return name;
  if (shown.tagName !== "IMG") return Object.assign(shown, { controls: true, ariaLabel: file.name });
  // An image has no height until it has loaded.
  Object.assign(shown, { alt: file.name, hidden: true });
  shown.onload = () => following(() => (shown.hidden = false));
  return shown;
}

// Returns the file as the draft shows it, with a choice of pages once it is known to have several.
export function draftFile(attachment, onRemove) {
  const { file } = attachment;
  const remove = button("×", onRemove, { ariaLabel: `Remove ${file.name}` });
  const item = element("li", {}, preview(file, ""), element("span", { className: "name" }, file.name), remove);
  measured(file).then((size) => {
    if (!(size?.pages > 1)) return;
    const limit = pagesThatFit(size);
    const fit = limit && limit < size.pages ? `, about ${limit} fit` : "";
    const choice = element("input", { value: attachment.pages, placeholder: fit ? `like 1-${limit}` : "all" });
    choice.oninput = () => (attachment.pages = choice.value);
    item.append(element("label", {}, `${count(size.pages, "page")}${fit}. Read `, choice));
  });
  return item;
}
