// Asks the model for one turn's answer.
import { answer, filePart } from "./api.js";
import { modelFor } from "./models.js";
import { described } from "./status.js";

// Whether the turns exceed the model's context, or have more files than one request may.
export function isTooMuch(error) {
  return error.status === 413 || /maximum context length/.test(error.message);
}

async function messagesOf({ question, attachments, answer }) {
  const parts = [...(await Promise.all(attachments.map(filePart))), { type: "text", text: question }];
  return [
    { role: "user", content: attachments.length ? parts : question },
    { role: "assistant", content: answer },
  ];
}

// The server names a file by its place in the messages. This gives the error the file's own name,
// and its `attachment`.
function withFileName(error, turns) {
  const [place, message, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(error.message) ?? [];
  const attachment = place && turns[message / 2]?.attachments[part];
  if (!attachment) return error;
  return Object.assign(error, { attachment, message: attachment.file.name + error.message.slice(place.length) });
}

// Has the model take in a draft's pictures while the question is being typed. A failure will show when it is sent.
export async function readAhead(earlier, attachments, signal) {
  const pictures = attachments.filter(({ file }) => /^image\/(?!tiff)/.test(file.type));
  if (!pictures.length) return;
  try {
    const messages = (await Promise.all([...earlier, { question: "", attachments: pictures }].map(messagesOf))).flat().slice(0, -1);
    for await (const _ of answer({ model: modelFor("chat").name, messages, max_tokens: 1 }, signal));
  } catch {}
}

// Fills in the last of the turns, after any answer that it has. `onProgress` gets a status, and
// `onText` is called on each change.
async function stream(turns, { signal, onProgress, onText }) {
  const turn = turns.at(-1);
  const messages = (await Promise.all(turns.map(messagesOf))).flat();
  const asked = turn.answer ? { messages, continue_final_message: true, add_generation_prompt: false } : { messages: messages.slice(0, -1) };
  const hasTiles = turn.attachments.every(({ file }) => /^image|pdf$/.test(file.type));
  for await (const { progress, choices, usage, metrics } of answer({ model: modelFor("chat").name, ...asked }, signal)) {
    if (progress) onProgress(described(progress, hasTiles ? "tile" : "part"));
    if (metrics) Object.assign(turn, { usage, metrics });
    for (const { delta, finish_reason } of choices ?? []) {
      turn.answer = (turn.answer + (delta.content ?? "")).trimStart();
      turn.reasoning += delta.reasoning ?? "";
      turn.ending = finish_reason ?? turn.ending;
      onText();
    }
  }
}

// Answers `turn` after the `earlier` ones, without the oldest `drop` of those. If it drops any, it
// drops more until the rest fit. Returns those that it dropped.
export async function ask(earlier, turn, drop, listener) {
  const turns = [...earlier.slice(drop), turn];
  try {
    await stream(turns, listener);
    return earlier.slice(0, drop);
  } catch (error) {
    const left = earlier.length - drop;
    if (drop && left && isTooMuch(error)) return ask(earlier, turn, drop + Math.ceil(left / 2), listener);
    throw Object.assign(withFileName(error, turns), { isAlone: !left });
  }
}
