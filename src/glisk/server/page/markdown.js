// A model's Markdown as elements. Its HTML stays text and its images become links, so nothing is
// run or fetched. The sanitiser is a second guard, and decides which links may be followed.
import { copyButton, element } from "./dom.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import { Marked } from "./vendor/marked/marked.esm.js";

// Markdown would take these marks for emphasis: 2*3*4, a**2, 5~10 and 20~30, ~5, and __init__.
const literalMarks = {
  name: "literalMarks",
  level: "inline",
  tokenizer(source, earlier) {
    const isAfterOperand = /[A-Za-z0-9)\]]$/.test(earlier.at(-1)?.raw ?? "");
    const [raw] = /^(~(?!~)|__[a-z_]+__)/.exec(source) ?? (isAfterOperand ? /^\*+(?=[\w(.-])/.exec(source) : null) ?? [];
    return raw && { type: "text", raw, text: raw };
  },
};

const parser = new Marked({
  breaks: true,
  extensions: [literalMarks],
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image(token) {
      return this.link(token);
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  RETURN_DOM_FRAGMENT: true,
};

function wrap(node, className, ...before) {
  const wrapper = element("div", { className }, ...before);
  node.replaceWith(wrapper);
  wrapper.append(node);
}

// Returns Markdown that shows a text as it is.
export const escaped = (text) => text.replace(/[\\`*_[\]<>#~&|$]/g, "\\$&").replace(/\s+/g, " ");

export function rendered(markdown) {
  // An answer like "2019." would be an empty list.
  if (/^\s*\d+[.)]\s*$/.test(markdown)) return element("p", {}, markdown);
  const fragment = DOMPurify.sanitize(parser.parse(markdown), ALLOWED);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const table of fragment.querySelectorAll("table")) wrap(table, "table");
  for (const code of fragment.querySelectorAll("pre")) wrap(code, "code", copyButton(code.textContent));
  return fragment;
}
