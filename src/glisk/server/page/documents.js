// Documents to Markdown: each page beside what was read on it.
import { convert } from "./api.js";
import { $, copyButton, count, downloadButton, element, stemOf } from "./dom.js";
import { Item, Job } from "./job.js";
import { escaped, rendered } from "./markdown.js";
import { modelFor } from "./models.js";
import { described } from "./status.js";

const form = $("#documents");

function sheet(file, { number, picture, shown, incomplete }) {
  return element(
    "article",
    { className: "sheet" },
    element("h3", {}, `Page ${number}`, incomplete && element("strong", {}, " is incomplete")),
    picture ? element("img", { src: picture, alt: `${file.name}, page ${number}` }) : element("div", {}),
    element("div", { className: "markdown" }, shown ? rendered(shown) : element("p", { className: "note" }, "This page has no text.")),
  );
}

class Conversion extends Item {
  #choice;
  #numbers = null; // Of all its pages, once the server has said.
  #texts = []; // One for each page that is done.

  constructor(file, choice) {
    const suffix = choice && `, pages ${choice}`;
    super(file, file.name + suffix);
    this.#choice = choice;
    this.title = file.name + suffix;
    this.stem = stemOf(file) + suffix;
  }

  get hasResult() {
    return this.#texts.length > 0;
  }

  // What was read before a stop or a failure says that it is not all.
  get markdown() {
    const rest = this.state === "whole" ? "" : `[The conversion stopped here, after ${count(this.#texts.length, "page")}]`;
    return `${[...this.#texts, rest].filter(Boolean).join("\n\n")}\n`;
  }

  buttons() {
    const label = this.state === "whole" ? "Download Markdown" : `Download the ${count(this.#texts.length, "page")} so far`;
    return this.hasResult ? [downloadButton(label, `${this.stem}.md`, this.markdown), copyButton(this.markdown)] : [];
  }

  // At the end, the Markdown of this run's joined pages takes the place of theirs.
  async run({ signal, status }) {
    const texts = this.#texts;
    const before = texts.length;
    const pages = this.#numbers?.slice(before).join() ?? this.#choice;
    if (before && !pages) return;
    const fields = { pages, model: modelFor("documents").name };
    for await (const { numbers, progress, page, joined } of convert(this.file, fields, signal)) {
      this.#numbers ??= numbers;
      if (page) {
        this.body.append(sheet(this.file, page));
        texts.push(page.markdown);
      }
      if (joined !== undefined) texts.fill("", before).fill(joined, before, before + 1);
      const total = this.#numbers.length;
      const { text, share } = progress ? described(progress, "tile") : { text: "Opening…" };
      if (texts.length < total) status.show({ text: `Page ${texts.length + 1} of ${total}. ${text}`, share: total > 1 ? texts.length / total : share });
    }
  }
}

// A choice of pages is for the files that are given next, and not for later ones.
function conversions(files) {
  const choice = form.elements.pages.value.trim();
  if (files.length) form.elements.pages.value = "";
  return files.map((file) => new Conversion(file, choice));
}

function offerAll() {
  const { items } = job;
  const isDone = items.every(({ state }) => !["waiting", "running"].includes(state));
  const all = items.map((each) => `# ${escaped(each.title)}\n\n${each.hasResult ? each.markdown : "[This file was not converted]\n"}`);
  const download = downloadButton("Download all as one", "documents.md", all.join("\n---\n\n"));
  download.addEventListener("click", () => items.forEach((each) => (each.isSaved = true)));
  const isWanted = isDone && items.filter((each) => each.hasResult).length > 1;
  form.querySelector(".results").replaceChildren(...(isWanted ? [download] : []));
}

const job = new Job("documents", $("#sheets"), conversions, offerAll);

export const documentsMode = { take: job.take, stop: () => job.stop(), wouldLoseWork: () => job.wouldLoseWork };
