// Keeps chats in the browser's IndexedDB. This is version 1 of the database "glisk".
//
//   turns        { chat, id, question, answer, reasoning, ending, usage, metrics, dropped }
//   attachments  { chat, id, attachments: [{ file, pages }] }
//
// Both are keyed by [chat, id], and an id is the time of asking, in milliseconds. Files are apart so
// that they are written once. Turns are written singly, so two tabs lose none of each other's.

const VERSION = 1;
const STORES = ["turns", "attachments"];
let opened;

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function open() {
  const request = indexedDB.open("glisk", VERSION);
  request.onupgradeneeded = () => {
    for (const name of STORES) request.result.createObjectStore(name, { keyPath: ["chat", "id"] });
  };
  return resultOf(request);
}

// Calls `act` with both stores. Returns its result once the transaction is whole.
async function transact(mode, act) {
  opened ??= open();
  const transaction = (await opened).transaction(STORES, mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [result] = await Promise.all([act(...STORES.map((name) => transaction.objectStore(name))), ended]);
  return result;
}

const allOf = (chat) => IDBKeyRange.bound([chat, 0], [chat, Infinity]);

export function addTurn({ attachments, ...turn }) {
  return transact("readwrite", (turns, files) => {
    turns.put(turn);
    files.put({ chat: turn.chat, id: turn.id, attachments });
  });
}

// Saves a turn's changes, unless it has been deleted.
export function updateTurn({ attachments, ...turn }) {
  return transact("readwrite", async (turns) => {
    if (await resultOf(turns.count([turn.chat, turn.id]))) turns.put(turn);
  });
}

export function deleteTurn({ chat, id }) {
  return transact("readwrite", (...stores) => stores.forEach((store) => store.delete([chat, id])));
}

export function deleteChat(chat) {
  return transact("readwrite", (...stores) => stores.forEach((store) => store.delete(allOf(chat))));
}

export function turnsOf(chat) {
  return transact("readonly", async (...stores) => {
    const [turns, files] = await Promise.all(stores.map((store) => resultOf(store.getAll(allOf(chat)))));
    return turns.map((turn, index) => ({ ...turn, ...files[index] }));
  });
}

// Returns each chat's { id, title, time }, the latest first.
export function chats() {
  return transact("readonly", async (turns, files) => {
    const found = new Map();
    for (const { chat, id, question } of await resultOf(turns.getAll())) {
      const title = found.get(chat)?.title || question || (await resultOf(files.get([chat, id]))).attachments[0].file.name;
      found.set(chat, { id: chat, title, time: id });
    }
    return [...found.values()].sort((a, b) => b.time - a.time);
  });
}
