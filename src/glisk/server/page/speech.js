// A recording, or the microphone, to timed text.
import { transcribe } from "./api.js";
import { $, button, clock, copyButton, downloadButton, element, following, refill } from "./dom.js";
import { Job } from "./job.js";
import { record } from "./microphone.js";
import { clearProblem, showProblem } from "./problem.js";
import { Status } from "./status.js";

const DOWNLOADS = { txt: "Download text", srt: "Subtitles", vtt: "VTT" };
const form = $("#speech");

function line({ start, text }, player) {
  const play = () => {
    player.currentTime = start;
    player.play();
  };
  return element("li", {}, button(clock(start), play, { title: "Play from here" }), element("span", {}, text));
}

async function transcribeFile([file], { signal, status, offer }) {
  const player = element("audio", { src: URL.createObjectURL(file), controls: true });
  const lines = element("ol", { className: "lines" });
  player.onerror = () => (player.hidden = true);
  refill($("#transcript"), element("h2", {}, file.name), player, lines);
  status.show({ text: "Listening…" });
  for await (const { segment, files } of transcribe(file, form.elements.language.value, signal)) {
    if (segment) {
      following(() => lines.append(line(segment, player)));
      status.show({ text: `Listening, at ${clock(segment.start)}…`, share: segment.start / player.duration || null });
    } else if (files.txt) {
      const downloads = Object.entries(DOWNLOADS).map(([suffix, label]) => downloadButton(label, file, suffix, files[suffix]));
      following(() => offer(...downloads, copyButton(files.txt)));
    } else {
      lines.replaceWith(element("p", { className: "note" }, "No speech was heard."));
    }
  }
}

const job = new Job(form, transcribeFile);
let isRecording = false;

// Records until the button is pressed again. Returns the file.
async function recording(toggle) {
  const status = new Status(form.querySelector(".status"), "Starting the microphone…");
  try {
    const finish = await record(() => {
      status.show({ text: "Recording…" });
      Object.assign(toggle, { textContent: "Finish recording", disabled: false });
    });
    await new Promise((resolve) => (toggle.onclick = resolve));
    return await finish();
  } finally {
    status.end();
  }
}

function setRecording(value) {
  isRecording = value;
  for (const control of form.querySelectorAll("button")) control.disabled = value;
  Object.assign(form.elements.record, { textContent: "Record", onclick: dictate });
}

async function dictate({ detail: clicks }) {
  if (clicks > 1) return; // The rest of a double click that finished a recording.
  setRecording(true);
  clearProblem();
  await job.end();
  try {
    job.run([await recording(form.elements.record)]);
  } catch (error) {
    showProblem(error.message);
  }
  setRecording(false);
}

function take(files) {
  if (isRecording) showProblem("Finish the recording first.");
  else if (files.length > 1) showProblem("Give one recording at a time.");
  else job.run(files);
}

export const speechMode = { start: () => setRecording(false), take, stop: () => job.stop() };
