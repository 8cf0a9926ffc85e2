// Asks the server what its model can do, and offers those modes. A mode has `take`, for files and
// any text that came with them, and `stop`. It may have `start`, given the model, and `enter`.
import { servedModel } from "./api.js";
import { chatMode } from "./chat.js";
import { documentsMode } from "./documents.js";
import { $ } from "./dom.js";
import { report } from "./problem.js";
import { speechMode } from "./speech.js";

const MODES = { chat: chatMode, documents: documentsMode, speech: speechMode };
const tabs = [...$("#modes").children];
let mode = null;

function enter(name) {
  mode = MODES[name];
  history.replaceState(null, "", `#${name}`);
  document.body.dataset.shows = name;
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== name;
  for (const tab of tabs) tab.ariaPressed = tab.value === name;
  mode.enter?.();
}

async function offer(model) {
  const wanted = location.hash.slice(1);
  for (const name of model.modes) await MODES[name].start?.(model);
  for (const tab of tabs) Object.assign(tab, { hidden: !model.modes.includes(tab.value), onclick: () => enter(tab.value) });
  $("#modes").hidden = model.modes.length < 2;
  $("#idle").hidden = model.modes.length > 0;
  Object.assign($("#model"), { textContent: model.name.split("/").findLast(Boolean), title: model.name });
  if (model.modes.length) enter(model.modes.includes(wanted) ? wanted : model.modes[0]);
}

function connect() {
  servedModel().then(offer, (error) => report(error, connect));
}

function take(event, transfer) {
  const files = [...transfer.files];
  if (!files.length) return;
  // A file manager copies its files' names or addresses as text.
  const text = transfer.getData("text/plain");
  const isNames = text.split(/[\r\n]+/).every((line) => line.startsWith("file:") || files.some(({ name }) => name === line));
  event.preventDefault();
  mode?.take(files, isNames ? "" : text);
}

addEventListener("keydown", (event) => event.key === "Escape" && !$("#chats").open && mode?.stop());
addEventListener("paste", (event) => take(event, event.clipboardData));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  take(event, event.dataTransfer);
});
connect();
