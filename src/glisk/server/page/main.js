// Asks the server what its models can do, and offers those modes. A mode has `take`, for files and any
// text that came with them, `stop` and `wouldLoseWork`. It may have `start`, `enter` and `onModel`.
import { chatMode } from "./chat.js";
import { documentsMode } from "./documents.js";
import { $ } from "./dom.js";
import { fetchModes, showModelOf } from "./models.js";
import { Problems, showProblemOf } from "./problem.js";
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
  showModelOf(name, mode.onModel);
  showProblemOf(name);
  mode.enter?.();
}

async function offer(modes) {
  const wanted = location.hash.slice(1);
  for (const name of modes) await MODES[name].start?.();
  for (const tab of tabs) Object.assign(tab, { hidden: !modes.includes(tab.value), onclick: () => enter(tab.value) });
  $("#modes").hidden = modes.length < 2;
  $("#idle").hidden = modes.length > 0;
  if (modes.length) enter(modes.includes(wanted) ? wanted : modes[0]);
}

function connect() {
  fetchModes().then(offer, (error) => new Problems(null).report(error, connect));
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
addEventListener("beforeunload", (event) => Object.values(MODES).some((each) => each.wouldLoseWork()) && event.preventDefault());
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
