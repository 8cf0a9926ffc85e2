// The draft of the next question: { question, attachments }. Its text outlasts a reload.
import { copyOf, draftFile } from "./attachment.js";
import { $, refill } from "./dom.js";

const DRAFT = "glisk-draft";
const ACCEPTED = { image: "image/*,.pdf,.heic", video: "video/*,.mkv", audio: "audio/*" };
const box = $("#question");
let attachments = [];
let copying = Promise.resolve();
let onAttachments = () => {};

function textChanged() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
  sessionStorage.setItem(DRAFT, box.value.slice(0, 1e6)); // The storage holds about 5 MB.
}

function setAttachments(chosen) {
  attachments = chosen;
  const without = (gone) => () => setAttachments(attachments.filter((other) => other !== gone));
  refill($("#attached"), ...chosen.map((each) => draftFile(each, without(each))));
  onAttachments(chosen);
  box.focus();
}

export function currentDraft() {
  return { question: box.value.trim(), attachments };
}

export function clearDraft() {
  box.value = "";
  textChanged();
  setAttachments([]);
}

// Puts a question back, before whatever has been typed since.
export function restoreDraft(draft) {
  box.value = [draft.question, box.value].filter(Boolean).join("\n");
  textChanged();
  setAttachments([...draft.attachments, ...attachments]);
}

// Puts text at the cursor, with a space after any word before it.
export function insert(text) {
  const space = /\S$/.test(box.value.slice(0, box.selectionStart)) ? " " : "";
  box.setRangeText(space + text, box.selectionStart, box.selectionEnd, "end");
  focusComposer();
}

// `text` is what was pasted or dropped with the files.
export function attach(files, text = "") {
  box.setRangeText(text, box.selectionStart, box.selectionEnd, "end");
  textChanged();
  copying = copying.then(async () => {
    const copies = await Promise.all(files.map(copyOf));
    setAttachments([...attachments, ...copies.map((file) => ({ file, pages: "" }))]);
  });
}

// Resolves once every file that was given is in the draft.
export const attached = () => copying;

export function markAtFault(attachment) {
  const item = $("#attached").children[attachments.indexOf(attachment)];
  item?.classList.add("at-fault");
  item?.scrollIntoView({ block: "nearest" });
  item?.querySelector("input")?.focus();
}

// Stop has a place of its own, so the second click of a double click cannot land on it.
export function setBusy(busy) {
  $("#send").disabled = busy;
  $("#stop").hidden = !busy;
}

export function focusComposer() {
  textChanged();
  box.focus();
}

export function suitComposerTo({ kinds }) {
  $("#attach").hidden = !kinds.length;
  $("#picker").accept = kinds.map((kind) => ACCEPTED[kind]).join();
  setAttachments(attachments);
}

// `onFiles` is given the attachments whenever they have changed.
export function startComposer(onSend, onFiles) {
  onAttachments = onFiles;
  box.value = sessionStorage.getItem(DRAFT) ?? "";
  box.oninput = textChanged;
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    onSend();
  };
  $("#composer").onsubmit = (event) => {
    event.preventDefault();
    onSend();
  };
  $("#attach").onclick = () => $("#picker").click();
  $("#picker").onchange = ({ target }) => {
    attach([...target.files]);
    target.value = "";
  };
}
