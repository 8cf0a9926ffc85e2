// The server's routes for this page, which `glisk/api/page` defines.

const KEY = "glisk-key";

// A failed request. `status` is HTTP's, 0 if the server could not be reached, or absent if it was not asked.
export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return [0, 408, 429].includes(this.status) || this.status >= 500;
  }
}

// Saves the key for this tab, as a header can hold it: in bytes, without control characters.
export function useKey(key) {
  const bytes = new TextEncoder().encode(key.replace(/\p{Cc}/gu, "").trim());
  sessionStorage.setItem(KEY, String.fromCharCode(...bytes));
}

// Browsers report a lost connection as a TypeError, each in its own words.
const lost = (message) => (error) => {
  throw error instanceof TypeError ? new Failure(message, 0) : error;
};

async function call(route, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const options = { method: body ? "POST" : "GET", headers: key ? { Authorization: `Bearer ${key}` } : {} };
  const response = await fetch(`page/api/${route}`, { ...options, body, signal }).catch(
    lost("The server cannot be reached. Check that it is still running."),
  );
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Failure(reply?.error?.message ?? `The server answered with error ${response.status}.`, response.status);
}

async function* events(route, body, signal) {
  const cutOff = "The connection to the server was lost. Check that it is still running.";
  const response = await call(route, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(lost(cutOff));
    if (done) throw new Failure(cutOff, 0);
    const whole = (pending + value).split("\n\n");
    pending = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Failure(event.error.message, event.error.code);
      yield event;
    }
  }
}

const unreadable = (file) => new Failure(`${file.name} cannot be read. It may have changed, or be too large for a browser.`);

// Returns the form that uploads a file. It reads a byte first, or a missing file would look like a lost server.
async function upload(file, fields = {}) {
  await file.slice(0, 1).arrayBuffer().catch(() => Promise.reject(unreadable(file)));
  const form = new FormData();
  for (const [name, value] of Object.entries({ ...fields, name: file.name, file })) form.append(name, value);
  return form;
}

// Returns an attachment as a `file` part, whose kind the server tells from its content.
export function filePart({ file, pages }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onloadend = () => {
      if (reader.result) resolve({ type: "file", file: { file_data: reader.result, pages: pages || null } });
      else reject(unreadable(file));
    };
    reader.readAsDataURL(file);
  });
}

// Returns { name, modes, models, loads_on_request }, where `models` has a list for each mode.
export async function servedModels() {
  return (await call("models")).json();
}

// Returns { pages, tokens }, of which the second is for one page.
export async function measure(file, model) {
  return (await call("measure", await upload(file, { model }))).json();
}

// Yields { progress } until the model writes, and then OpenAI's chunks. The last has `usage` and `metrics`.
export function answer(fields, signal) {
  return events("answer", JSON.stringify({ ...fields, temperature: 0, stream: true, return_metrics: true }), signal);
}

// Yields { numbers }, for each of those pages some { progress } and one { page }, and then { joined }.
export async function* convert(file, fields, signal) {
  yield* events("convert", await upload(file, fields), signal);
}

// Yields each { segment } after any `earlier` ones, and then { notes, files }, of gaps and subtitles.
export async function* transcribe(file, fields, signal) {
  yield* events("transcribe", await upload(file, fields), signal);
}

// A browser can give a WebSocket its key only as a subprotocol, which allows few characters.
export function realtimeSocket() {
  const key = sessionStorage.getItem(KEY);
  const escaped = key?.replace(/\W/g, (byte) => `%${byte.charCodeAt().toString(16).padStart(2, "0")}`);
  const address = new URL("v1/realtime", location.href.replace(/^http/, "ws"));
  return new WebSocket(address, ["realtime", ...(key ? [`glisk-key.${escaped}`] : [])]);
}
