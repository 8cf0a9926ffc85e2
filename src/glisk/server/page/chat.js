// The chat page. Text only ever enters the document as text nodes, so none of it can run as HTML.
import { answer, filePart, servedModel, useKey } from "./api.js";

const $ = (id) => document.getElementById(id);
let history = [];
let attached = [];
let running = null; // The AbortController of the answer in progress.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Shows the name if the browser cannot show the file, as with a PDF or HEIC.
function preview(file, controls) {
  const name = element("span", { className: "name" }, file.name);
  const tag = { image: "img", video: "video" }[file.type.split("/")[0]];
  if (!tag) return [name];
  const shown = element(tag, { src: URL.createObjectURL(file), alt: controls ? file.name : "", controls });
  shown.onerror = () => shown.replaceWith(controls ? name : "");
  shown.onload = () => {
    URL.revokeObjectURL(shown.src);
    if (controls) $("scroller").scrollTop = $("scroller").scrollHeight;
  };
  return controls ? [shown] : [shown, name];
}

function setAttached(files) {
  attached = files;
  const items = files.map((file, index) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    remove.onclick = () => setAttached(attached.filter((_, other) => other !== index));
    return element("li", {}, ...preview(file, false), remove);
  });
  $("attached").replaceChildren(...items);
  $("question").focus();
}

function setQuestion(text) {
  const box = $("question");
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

function report(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error?.message ?? "";
  if (error?.status !== 401) return;
  $("unlock").hidden = false;
  $("key").focus();
}

function statistics({ usage, metrics }) {
  const seconds = (value) => `${value.toFixed(2)} s`;
  const rate = metrics.generate_seconds && (usage.completion_tokens - 1) / metrics.generate_seconds;
  const entries = [
    ["first token", seconds(metrics.first_token_seconds)],
    ["media", seconds(metrics.fetch_seconds + metrics.media_seconds)],
    ["tower", seconds(metrics.tower_seconds)],
    ["prefill", seconds(metrics.prefill_seconds)],
    ["prompt", `${usage.prompt_tokens} tokens, ${usage.prompt_tokens_details.cached_tokens} cached`],
    metrics.pieces && ["pieces", `${metrics.pieces}, ${Math.max(0, metrics.pieces - metrics.pieces_encoded)} cached`],
    ["answer", `${usage.completion_tokens} tokens` + (usage.completion_tokens > 1 ? `, ${rate.toFixed(0)}/s` : "")],
  ];
  return entries.filter(Boolean).map(([name, value]) => element("li", {}, `${name} `, element("b", {}, value)));
}

// Keeps the newest text in view, unless the reader has scrolled up.
function following(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 80;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  $("question").focus();
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function send() {
  const [question, files, turns] = [$("question").value.trim(), attached, history];
  if (running || !(question || files.length)) return;
  const asked = element("article", { className: "user" }, ...files.flatMap((file) => preview(file, true)), element("p", {}, question));
  const [text, stats] = [element("p", { className: "text" }), element("ul", { className: "stats" })];
  const thoughts = element("details", { className: "thoughts" }, element("summary", {}, "Reasoning"), element("p", {}));
  const reply = element("article", { className: "assistant", ariaBusy: "true" }, text, stats);
  $("log").append(asked, reply);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  setQuestion("");
  setAttached([]);
  report(null);
  setRunning(new AbortController());
  let message, failure;
  try {
    const parts = [...(await Promise.all(files.map(filePart))), { type: "text", text: question }];
    message = { role: "user", content: files.length ? parts : question };
    for await (const chunk of answer([...turns, message], running.signal)) {
      const choice = chunk.choices[0];
      following(() => {
        const more = choice?.delta.content ?? "";
        if (choice?.delta.reasoning) {
          if (!thoughts.isConnected) text.before(thoughts);
          thoughts.lastChild.append(choice.delta.reasoning);
        }
        if (text.firstChild) text.firstChild.appendData(more);
        else if (more.trim()) text.append(more.trimStart());
        if (choice?.finish_reason === "length") stats.append(element("li", {}, "The context is full."));
        if (chunk.metrics) stats.append(...statistics(chunk));
      });
    }
  } catch (error) {
    failure = error;
  }
  reply.ariaBusy = "false";
  setRunning(null);
  if (turns !== history) return; // A new chat has begun.
  if (failure && !text.textContent) {
    // Nothing came of it, so the question goes back to be changed or sent again.
    asked.remove();
    reply.remove();
    setQuestion([question, $("question").value].filter(Boolean).join("\n"));
    setAttached([...files, ...attached]);
  } else {
    if (failure) stats.append(element("li", {}, "Stopped."));
    turns.push(message, { role: "assistant", content: text.textContent });
  }
  if (failure?.name !== "AbortError") report(failure);
}

async function connect() {
  try {
    $("model").textContent = (await servedModel()).id;
    $("unlock").hidden = true;
    report(null);
    $("question").focus();
  } catch (error) {
    report(error);
    $("problem").hidden = error.status === 401 && !$("key").value;
  }
}

function take(event, files) {
  if (!files.length) return;
  event.preventDefault();
  setAttached([...attached, ...files]);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
  connect();
};
$("question").oninput = () => setQuestion($("question").value);
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("attach").onclick = () => $("picker").click();
$("picker").onchange = (event) => {
  take(event, [...$("picker").files]);
  $("picker").value = "";
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  history = [];
  for (const video of $("log").querySelectorAll("video")) URL.revokeObjectURL(video.src);
  $("log").replaceChildren();
  report(null);
  setAttached([]);
};
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
addEventListener("paste", (event) => take(event, event.clipboardData.files));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  take(event, event.dataTransfer.files);
});
connect();
