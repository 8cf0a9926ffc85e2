// What the modes for documents and speech share: a list of files that are worked on in turn.
import { $, button, element, following, refill } from "./dom.js";
import { announceLoading } from "./models.js";
import { Problems, wordsOf } from "./problem.js";
import { Status } from "./status.js";

const NOTES = {
  waiting: "Waiting for its turn.",
  stopped: "Not begun.",
  partial: "Unfinished: this is only a part of it.",
};

// One file and its result. A subclass has `hasResult`, `buttons()`, and `run({ signal, status })`,
// which adds to `body` and goes on from wherever the last run ended.
export class Item {
  state = "waiting"; // Or running, whole, stopped, or failed.
  isSaved = false;
  body = element("div", {});
  #note = element("p", { className: "note state" });
  #results = element("div", { className: "results" });

  constructor(file, title) {
    this.file = file;
    this.remover = button("×", null, { ariaLabel: `Remove ${file.name}` });
    this.#results.onclick = ({ target }) => (this.isSaved ||= target.matches("button"));
    const heading = element("div", { className: "heading" }, element("h2", {}, title), this.remover);
    this.node = element("section", { className: "item" }, heading, this.body, this.#note, this.#results);
  }

  get isUnsaved() {
    return this.hasResult && !this.isSaved;
  }

  // `fault` is why it has failed.
  enter(state, fault = "") {
    const isPartial = this.hasResult && ["stopped", "failed"].includes(state);
    this.state = state;
    this.isSaved = false;
    this.node.dataset.state = state;
    this.#note.textContent = `${fault} ${NOTES[isPartial ? "partial" : state] ?? ""}`.trim();
    this.#results.replaceChildren(...(["waiting", "running"].includes(state) ? [] : this.buttons()));
  }
}

export class Job {
  items = [];
  #mode;
  #form;
  #holder;
  #onChange;
  #running = null; // The AbortController of the item in progress.

  // `makeItems` is given files, and `onChange` is called when the items have changed.
  constructor(mode, holder, makeItems, onChange = () => {}) {
    const form = $(`#${mode}`);
    const picker = form.querySelector("[type=file]");
    this.#mode = mode;
    this.#form = form;
    this.#holder = holder;
    this.#onChange = onChange;
    this.problems = new Problems(mode);
    this.take = (files) => this.add(makeItems(files));
    form.elements.choose.onclick = () => picker.click();
    form.elements.stop.onclick = () => this.stop();
    form.elements.resume.onclick = () => this.#resume();
    picker.onchange = () => {
      this.take([...picker.files]);
      picker.value = "";
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.items.length) this.take([this.items.at(-1).file]);
    };
  }

  get wouldLoseWork() {
    return this.items.some((item) => item.isUnsaved || ["waiting", "running"].includes(item.state));
  }

  add(items) {
    for (const item of items) {
      item.remover.onclick = () => this.#remove(item);
      item.enter("waiting");
      this.items.push(item);
      this.#holder.append(item.node);
    }
    if (!this.#running) items[0]?.node.scrollIntoView({ block: "start" });
    this.#work();
  }

  stop() {
    this.#running?.abort();
    for (const item of this.#inState("waiting")) item.enter("stopped");
  }

  #inState(state) {
    return this.items.filter((item) => item.state === state);
  }

  #resume() {
    for (const item of this.#inState("stopped")) item.enter("waiting");
    this.problems.clear();
    this.#work();
  }

  #remove(item) {
    if (item.isUnsaved && !confirm(`Remove ${item.file.name}? It has not been downloaded.`)) return;
    if (item.state === "running") this.#running.abort();
    this.items = this.items.filter((other) => other !== item);
    refill(item.node);
    item.node.remove();
    this.#refresh();
  }

  #refresh() {
    const { stop, resume, again } = this.#form.elements;
    stop.hidden = !this.#running;
    resume.hidden = Boolean(this.#running) || !this.#inState("stopped").length;
    again.hidden = Boolean(this.#running) || !this.items.length;
    this.#onChange();
  }

  async #work() {
    while (!this.#running && this.#inState("waiting").length) {
      this.#running = new AbortController();
      await this.#attempt(this.#inState("waiting")[0], this.#running.signal);
      this.#running = null;
    }
    this.#refresh();
  }

  // A file's own fault is noted beside it, and the others go on. The server's stops them all.
  async #attempt(item, signal) {
    const status = new Status(this.#form.querySelector(".status"), "Opening the file…");
    item.enter("running");
    this.#refresh();
    try {
      await announceLoading(this.#mode, status);
      await item.run({ signal, status });
      following(() => item.enter("whole"));
    } catch (error) {
      const isServers = error.mayPass || error.status === 401;
      if (isServers) {
        this.stop();
        this.problems.report(error, () => this.#resume());
      }
      following(() => (signal.aborted ? item.enter("stopped") : item.enter("failed", `${wordsOf(error).replace(/\.$/, "")}.`)));
    }
    status.end();
  }
}
