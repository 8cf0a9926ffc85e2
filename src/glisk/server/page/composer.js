// The draft of the next question: { question, attachments }. Its text outlasts a reload.
import { draftFile } from "./attachment.js";
import { $, refill } from "./dom.js";

const DRAFT = "glisk-draft";
const ACCEPTED = { image: "image/*,.pdf,.heic", video: "video/*,.mkv", audio: "audio/*" };
const box = $("#question");
let attachments = [];
let context = 0;

function textChanged() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
  sessionStorage.setItem(DRAFT, box.value.slice(0, 1e6)); // The storage holds about 5 MB.
}

function setAttachments(chosen) {
  attachments = chosen;
  const without = (gone) => () => setAttachments(attachments.filter((other) => other !== gone));
  refill($("#attached"), ...chosen.map((each) => draftFile(each, context, without(each))));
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

// `text` is what was pasted or dropped with the files.
export function attach(files, text = "") {
  box.setRangeText(text, box.selectionStart, box.selectionEnd, "end");
  textChanged();
  setAttachments([...attachments, ...files.map((file) => ({ file, pages: "" }))]);
}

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

export function startComposer(model, onSend) {
  context = model.context;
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
  $("#attach").hidden = !model.kinds.length;
  $("#attach").onclick = () => $("#picker").click();
  $("#picker").accept = model.kinds.map((kind) => ACCEPTED[kind]).join();
  $("#picker").onchange = ({ target }) => {
    attach([...target.files]);
    target.value = "";
  };
}
