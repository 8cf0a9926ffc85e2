// What the modes for documents and speech share: a form that chooses files, and runs one job on them.
import { clearProblem, report } from "./problem.js";
import { Status } from "./status.js";

export class Job {
  #form;
  #work;
  #files = [];
  #running = null;

  // `work` is given the files and { signal, status, offer }, where `offer` shows buttons for the result.
  constructor(form, work) {
    const picker = form.querySelector("[type=file]");
    this.#form = form;
    this.#work = work;
    form.elements.choose.onclick = () => picker.click();
    form.elements.stop.onclick = () => this.stop();
    picker.onchange = () => {
      if (picker.files.length) this.run([...picker.files]);
      picker.value = "";
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.#files.length) this.run(this.#files);
    };
    addEventListener("beforeunload", (event) => this.#running && event.preventDefault());
  }

  stop() {
    this.#running?.controller.abort();
  }

  // Stops any job in progress, and waits for it.
  async end() {
    this.stop();
    await this.#running?.ended;
  }

  async run(files) {
    while (this.#running) await this.end();
    const controller = new AbortController();
    this.#files = files;
    this.#running = { controller, ended: this.#attempt(controller.signal).finally(() => (this.#running = null)) };
  }

  async #attempt(signal) {
    const { stop, again } = this.#form.elements;
    const status = new Status(this.#form.querySelector(".status"), "Opening the file…");
    const offer = (...buttons) => this.#form.querySelector(".results").replaceChildren(...buttons);
    clearProblem();
    offer();
    stop.hidden = false;
    again.hidden = true;
    try {
      await this.#work(this.#files, { signal, status, offer });
    } catch (error) {
      report(error, () => this.run(this.#files));
    }
    status.end();
    stop.hidden = true;
    again.hidden = false;
  }
}
