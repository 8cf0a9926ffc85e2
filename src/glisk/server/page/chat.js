// The chat: its turns, and what is offered when one fails.
import { ask, isTooMuch, readAhead } from "./asking.js";
import { whyTooLong } from "./attachment.js";
import * as composer from "./composer.js";
import { startDictation } from "./dictation.js";
import { $, following, refill, scrollToEnd } from "./dom.js";
import { showEarlierChats } from "./earlier.js";
import { announceLoading, modelFor } from "./models.js";
import { Problems } from "./problem.js";
import { Status } from "./status.js";
import * as store from "./store.js";
import { TurnView } from "./turn.js";

const CURRENT = "glisk-chat"; // Where a tab notes the id of its chat.
const SAVE_MILLISECONDS = 1000; // Between saves of an answer that is being written.
const LEAVE_MILLISECONDS = 3000;
const FILE_NAMES = { image: ["a picture", "a PDF"], video: ["a video"], audio: ["a recording"] };

const problems = new Problems("chat");
let dictation = null;
let ahead = null; // The AbortController of the pictures that are being read ahead.
let chat; // { id, views, isUnsaved }, where `views` maps each turn to its view, in order.
let running = null; // The AbortController of the answer in progress.
let leaving = null; // A promise that outlasts the page, if the page is about to go.

const newId = () => `${Date.now()}-${Math.random()}`;
const remembered = () => [...chat.views.keys()].filter((turn) => !turn.dropped);

function saved(writing) {
  const own = chat;
  return writing.catch(() => {
    if (!own.isUnsaved) problems.show("This browser could not keep the chat, so a reload will lose it.");
    own.isUnsaved = true;
  });
}

function show(turn) {
  const view = new TurnView(turn);
  chat.views.set(turn, view);
  $("#log").append(view.node);
  return view;
}

function remove(turn) {
  chat.views.get(turn).remove();
  chat.views.delete(turn);
  saved(store.deleteTurn(turn));
}

function askAgain(turn, options) {
  remove(turn);
  submit(turn, options);
}

// Goes on from an answer that was broken off, or else asks again.
function retry(turn) {
  if (!turn.answer) return askAgain(turn);
  chat.views.get(turn).resume();
  return run(turn, false);
}

function readDraftAhead(attachments) {
  ahead?.abort();
  ahead = new AbortController();
  if (!running) readAhead(remembered(), attachments, ahead.signal);
}

function setRunning(controller) {
  running = controller;
  composer.setBusy(Boolean(controller));
}

function begin(id) {
  running?.abort();
  setRunning(null);
  chat = { id, views: new Map(), isUnsaved: false };
  sessionStorage.setItem(CURRENT, id);
  refill($("#log"));
  problems.clear();
  composer.focusComposer();
}

async function open(id) {
  const turns = await store.turnsOf(id).catch(() => []);
  begin(id);
  for (const turn of turns) show(turn).finish(modelFor("chat").context);
  scrollToEnd();
  const last = turns.at(-1);
  if (last?.ending === "interrupted") problems.show("The last answer was interrupted.", { Retry: () => retry(last) });
}

// The question is that of a turn that was cut off, or else the draft.
function offerRoom(turn) {
  problems.show("This chat is more than the model can hold at once.", {
    "Drop the oldest turns": () => (turn ? askAgain(turn, { drop: true }) : send({ drop: true })),
    "Ask in a new chat": () => {
      begin(newId());
      if (turn) submit(turn);
      else send();
    },
  });
}

// Makes a question the draft again, after nothing came of it.
function refused(turn, error) {
  remove(turn);
  composer.restoreDraft(turn);
  if (isTooMuch(error) && !error.attachment) {
    if (error.isAlone) problems.show(`This question is too much for the model, even alone. Send less text, or fewer files or pages. (${error.message})`);
    else offerRoom();
    return;
  }
  problems.report(error, send);
  composer.markAtFault(error.attachment);
}

// Streams the answer into the turn's view, and keeps it. Returns any error.
async function fill(turn, earlier, drop, signal) {
  const views = chat.views;
  const view = views.get(turn);
  const status = new Status(view.status, turn.attachments.length ? "Opening the files…" : "Waiting for the model…");
  let savedAt = -Infinity;
  const onText = () => {
    status.end();
    view.update();
    if (performance.now() - savedAt < SAVE_MILLISECONDS) return;
    savedAt = performance.now();
    saved(store.updateTurn(turn));
  };
  scrollToEnd();
  try {
    await announceLoading("chat", status);
    for (const old of await ask(earlier, turn, drop, { signal, onText, onProgress: (now) => status.show(now) })) {
      old.dropped = true;
      views.get(old).update();
      saved(store.updateTurn(old));
    }
  } catch (error) {
    if (signal.aborted) turn.ending = "stopped";
    return error;
  } finally {
    status.end();
    await saved(store.updateTurn(turn));
    following(() => view.finish(modelFor("chat").context));
  }
}

// Returns whether each document in the draft may fit. Otherwise it asks for a choice of pages.
async function documentsFit() {
  for (const attachment of composer.currentDraft().attachments) {
    const reason = await whyTooLong(attachment);
    if (!reason) continue;
    problems.show(reason);
    composer.markAtFault(attachment);
    return false;
  }
  return true;
}

// With `drop`, the older half of the chat makes room.
function submit({ question, attachments }, { drop = false } = {}) {
  const turn = { chat: chat.id, id: Date.now(), question, attachments, answer: "", reasoning: "", ending: "interrupted", dropped: false };
  saved(store.addTurn(turn));
  show(turn);
  return run(turn, drop);
}

async function run(turn, drop) {
  const own = chat;
  const earlier = remembered().filter((other) => other !== turn);
  setRunning(new AbortController());
  problems.clear();
  const error = await fill(turn, earlier, drop ? Math.ceil(earlier.length / 2) : 0, running.signal);
  await leaving; // A reload ends the request too, and then its turn is to be kept.
  if (own !== chat) return;
  setRunning(null);
  readDraftAhead(composer.currentDraft().attachments);
  if (error && !turn.answer && !turn.reasoning) refused(turn, error);
  else if (error) problems.report(error, () => retry(turn));
  else if (turn.usage?.total_tokens >= modelFor("chat").context && remembered().length > 1) offerRoom(turn);
}

async function send(options) {
  await composer.attached();
  if (running || !(await documentsFit())) return;
  const draft = composer.currentDraft();
  if (running || !(draft.question || draft.attachments.length)) return;
  composer.clearDraft();
  submit(draft, options);
}

function onModel() {
  const model = modelFor("chat");
  const files = new Intl.ListFormat("en", { type: "disjunction" }).format(model.kinds.flatMap((kind) => FILE_NAMES[kind]));
  $("#hint").textContent = files ? `Drop or paste ${files}, and ask about it.` : "Ask anything. This model reads only text.";
  composer.suitComposerTo(model);
}

async function start() {
  composer.startComposer(send, readDraftAhead);
  dictation = startDictation(problems);
  $("#stop").onclick = chatMode.stop;
  $("#clear").onclick = () => begin(newId());
  $("#earlier").onclick = () => showEarlierChats(problems, {
    onOpen: (id) => id === chat.id || open(id),
    onDelete: (id) => id === chat.id && begin(newId()),
  });
  addEventListener("beforeunload", () => (leaving = new Promise((resolve) => setTimeout(resolve, LEAVE_MILLISECONDS))));
  await open(sessionStorage.getItem(CURRENT) ?? newId());
  onModel();
}

export const chatMode = {
  start,
  onModel,
  enter() {
    composer.focusComposer();
    scrollToEnd();
  },
  wouldLoseWork: () => dictation?.isRecording || composer.currentDraft().attachments.length > 0,
  take: composer.attach,
  stop() {
    if (dictation.isRecording) dictation.cancel();
    else running?.abort();
    composer.focusComposer();
  },
};
