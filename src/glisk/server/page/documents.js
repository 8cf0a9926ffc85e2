// Documents to Markdown: each page beside what the model read on it.
import { convert } from "./api.js";
import { $, copyButton, count, downloadButton, element } from "./dom.js";
import { Job } from "./job.js";
import { rendered } from "./markdown.js";
import { described } from "./status.js";

function sheet(file, { number, picture, shown, incomplete }) {
  const title = `${file.name}, page ${number}`;
  return element(
    "article",
    { className: "sheet" },
    element("h2", {}, title, incomplete && element("strong", {}, " is incomplete")),
    picture ? element("img", { src: picture, alt: title }) : element("div", {}),
    element("div", { className: "markdown" }, shown ? rendered(shown) : element("p", { className: "note" }, "This page has no text.")),
  );
}

// Adds each page's Markdown to `texts` as it is shown. At the end, that of the joined pages takes their place.
async function convertFile(file, choice, texts, { signal, status }) {
  let total;
  let done = 0;
  for await (const { numbers, progress, page, joined } of convert(file, choice, signal)) {
    total ??= numbers.length;
    if (page) {
      $("#sheets").append(sheet(file, page));
      texts.push(page.markdown);
      done += 1;
    }
    if (joined !== undefined) texts.splice(-done, done, joined, ...Array(done - 1).fill(""));
    const { text, share } = progress ? described(progress, "tile") : { text: "Opening…" };
    if (done < total) status.show({ text: `Page ${done + 1} of ${total}. ${text}`, share: total > 1 ? done / total : share });
  }
}

async function convertAll(files, job) {
  const choice = $("#documents").elements.pages.value;
  const texts = [];
  let isWhole = false;
  $("#sheets").replaceChildren();
  try {
    for (const file of files) await convertFile(file, choice, texts, job);
    isWhole = true;
  } finally {
    // What was read before a stop or a failure can still be had, and says that it is not all.
    const rest = isWhole ? "" : `[The conversion stopped here, after ${count(texts.length, "page")}]`;
    const markdown = `${[...texts, rest].filter(Boolean).join("\n\n")}\n`;
    const label = isWhole ? "Download Markdown" : `Download the ${count(texts.length, "page")} so far`;
    if (texts.length) job.offer(downloadButton(label, files[0], "md", markdown), copyButton(markdown));
  }
}

const job = new Job($("#documents"), convertAll);

export const documentsMode = { take: (files) => job.run(files), stop: () => job.stop() };
