// The server's API, as the page uses it.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function useKey(key) {
  sessionStorage.setItem("glisk-key", key);
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("glisk-key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `the server answered ${response.status}`, response.status);
}

export async function servedModel() {
  return (await (await call("v1/models")).json()).data[0];
}

// A `file` part, whose kind the server tells from its content.
export function filePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    const failed = () => reject(new Error(`${file.name} cannot be read, or is too large for a browser`));
    reader.onload = () => (reader.result ? resolve({ type: "file", file: { file_data: reader.result } }) : failed());
    reader.onerror = failed;
    reader.readAsDataURL(file);
  });
}

// Yields each chunk of the answer. The last has `usage` and `metrics`.
export async function* answer(messages, signal) {
  const body = JSON.stringify({ messages, temperature: 0, stream: true, return_metrics: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the answer ended");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
