// Recordings, or the microphone, to timed text.
import { transcribe } from "./api.js";
import { captioned } from "./captions.js";
import { $, button, clock, copyButton, downloadButton, element, following, stemOf } from "./dom.js";
import { Item, Job } from "./job.js";
import { Recorder } from "./microphone.js";
import { modelFor } from "./models.js";

const SUBTITLES = { srt: "Subtitles", vtt: "VTT" };
const form = $("#speech");

function line({ start, text }, player) {
  const play = () => {
    player.currentTime = start;
    player.play();
  };
  return element("li", {}, button(clock(start), play, { title: "Play from here" }), element("span", {}, text.trim()));
}

class Transcription extends Item {
  #language = form.elements.language.value;
  #player;
  #lines = element("ol", { className: "lines" });
  #segments = [];
  #subtitles = {};
  #isRecorded;

  // What the microphone recorded is nowhere else, so it can be downloaded too.
  constructor(file, isRecorded = false) {
    super(file, file.name);
    this.#isRecorded = isRecorded;
    this.#player = element("audio", { src: URL.createObjectURL(file), controls: true });
    this.#player.onerror = () => (this.#player.hidden = true);
    this.body.append(this.#player, this.#lines);
  }

  get hasResult() {
    return this.#segments.length > 0;
  }

  get isUnsaved() {
    return (this.hasResult || this.#isRecorded) && !this.isSaved;
  }

  buttons() {
    const stem = stemOf(this.file);
    const sound = this.#isRecorded ? [downloadButton("Recording", this.file.name, this.file)] : [];
    if (!this.hasResult) return sound;
    const isWhole = this.state === "whole";
    const ending = isWhole ? "" : "[The transcript stopped here, before the end]\n";
    const text = (shown) => this.#segments.map((each) => `${shown(each)}${each.text.trim()}\n`).join("") + ending;
    const subtitles = Object.entries(this.#subtitles).map(([suffix, content]) => downloadButton(SUBTITLES[suffix], `${stem}.${suffix}`, content));
    const timed = text(({ start }) => `[${clock(start)}] `);
    return [downloadButton(isWhole ? "Download text" : "Download the text so far", `${stem}.txt`, timed), ...subtitles, ...sound, copyButton(text(() => ""))];
  }

  async run({ signal, status }) {
    const earlier = new Blob([JSON.stringify(this.#segments)]);
    const fields = { language: this.#language, model: modelFor("speech").name, earlier };
    for await (const { segment, notes, files } of transcribe(this.file, fields, signal)) {
      if (segment) {
        this.#segments.push(segment);
        following(() => this.#lines.append(line(segment, this.#player)));
        status.show({ text: `Listening, at ${clock(segment.start)}…`, share: segment.start / this.#player.duration || null });
        continue;
      }
      this.#subtitles = files;
      this.#segments = [...this.#segments, ...notes].sort((one, other) => one.start - other.start);
      if (notes.length) this.#lines.replaceChildren(...this.#segments.map((each) => line(each, this.#player)));
      if (!this.hasResult) this.#lines.replaceWith(element("p", { className: "note" }, "No speech was heard."));
    }
  }
}

const job = new Job("speech", $("#transcript"), (files) => files.map((file) => new Transcription(file)));

// Shows what is said while it is being recorded. Returns a function that ends that.
function showCaptions(stream) {
  const captions = $("#captions");
  const wanted = { model: modelFor("speech").name, language: form.elements.language.value.trim() || null };
  const end = captioned(stream, wanted, (text) => following(() => captions.append(element("p", {}, text))));
  return () => {
    end();
    captions.replaceChildren();
  };
}

const recorder = new Recorder(form, job.problems, {
  labels: ["Record", "Finish recording"],
  onStream: showCaptions,
  onFile: (file) => job.add([new Transcription(file, true)]),
});

export const speechMode = {
  take: job.take,
  stop: () => (recorder.isRecording ? recorder.cancel() : job.stop()),
  wouldLoseWork: () => recorder.isRecording || job.wouldLoseWork,
};
