// Records the microphone into a file, under a form's buttons `record` and `cancel`.
import { Failure } from "./api.js";
import { Status } from "./status.js";

const REASONS = {
  NotAllowedError: "The browser did not let this page use the microphone. Allow it in the site’s settings.",
  NotFoundError: "No microphone was found.",
};
const SLIGHT_MILLISECONDS = 10_000; // A longer recording is discarded only after a question.

async function microphone() {
  if (!navigator.mediaDevices) throw new Failure("Browsers allow the microphone only over HTTPS, or on this machine as localhost.");
  return navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Failure(REASONS[error.name] ?? "The microphone cannot be used. Another program may have it.");
  });
}

// Returns a function that ends the recording and returns its file. `onAudio` is called as audio arrives.
function record(stream, onAudio) {
  const recorder = new MediaRecorder(stream);
  const parts = [];
  const stopped = new Promise((resolve) => (recorder.onstop = resolve));
  recorder.ondataavailable = ({ data }) => {
    parts.push(data);
    if (data.size && recorder.state === "recording") onAudio();
  };
  recorder.start(500);
  return async () => {
    recorder.stop();
    await stopped;
    for (const track of stream.getTracks()) track.stop();
    const type = parts[0]?.type ?? "";
    return new File(parts, `recording.${/\/(\w+)/.exec(type)?.[1] ?? "webm"}`, { type });
  };
}

export class Recorder {
  #form;
  #problems;
  #options;
  #began = null;
  #end = null; // Ends the recording, given whether it is wanted.
  #hasAudio = false;

  // `labels` are the button's, at rest and while it records. `onStream` may use the sound
  // meanwhile, and returns a function that ends that.
  constructor(form, problems, options) {
    this.#form = form;
    this.#problems = problems;
    this.#options = options;
    form.elements.record.onclick = ({ detail: clicks }) => {
      if (clicks > 1) return;
      if (!this.isRecording) this.#run();
      else if (this.#hasAudio) this.#end(true);
    };
    form.elements.cancel.onclick = () => this.cancel();
  }

  get isRecording() {
    return this.#began !== null;
  }

  cancel() {
    if (performance.now() - this.#began < SLIGHT_MILLISECONDS || confirm("Discard this recording?")) this.#end(false);
  }

  async #run() {
    const { record: toggle, cancel } = this.#form.elements;
    const status = new Status(this.#form.querySelector(".recording"), "Starting the microphone…");
    const isWanted = new Promise((resolve) => (this.#end = resolve));
    this.#began = performance.now();
    this.#hasAudio = false;
    this.#problems.clear();
    cancel.hidden = false;
    try {
      const file = await this.#recorded(status, isWanted);
      if (await isWanted) this.#options.onFile(file);
    } catch (error) {
      this.#problems.report(error);
    }
    if (document.activeElement === cancel) toggle.focus();
    this.#began = null;
    status.end();
    cancel.hidden = true;
    toggle.textContent = this.#options.labels[0];
  }

  async #recorded(status, ended) {
    const stream = await microphone();
    const finish = record(stream, () => {
      this.#hasAudio = true;
      status.show({ text: "Recording…" });
      this.#form.elements.record.textContent = this.#options.labels[1];
    });
    const release = this.#options.onStream?.(stream);
    await ended;
    release?.();
    return finish();
  }
}
