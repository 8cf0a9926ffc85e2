// A model's Markdown as elements. Its HTML stays text and its images become links, so nothing is
// run or fetched. The sanitiser is a second guard, and decides which links may be followed.
import { copyButton, element } from "./dom.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import { Marked } from "./vendor/marked/marked.esm.js";

const parser = new Marked({
  breaks: true,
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

export function rendered(markdown) {
  // An answer like "2019." would be an empty list.
  if (/^\s*\d+[.)]\s*$/.test(markdown)) return element("p", {}, markdown);
  const fragment = DOMPurify.sanitize(parser.parse(markdown), ALLOWED);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const table of fragment.querySelectorAll("table")) wrap(table, "table");
  for (const code of fragment.querySelectorAll("pre")) wrap(code, "code", copyButton(code.textContent));
  return fragment;
}
