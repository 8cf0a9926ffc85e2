// A line that says how far the work is, with a bar and the time so far.
import { clock, element } from "./dom.js";

export class Status {
  #text = element("span", {});
  #time = element("span", { ariaHidden: "true" });
  #bar = element("progress", { ariaLabel: "Progress" });
  #holder;
  #timer;

  constructor(holder, text) {
    const began = performance.now();
    this.#holder = holder;
    this.#timer = setInterval(() => (this.#time.textContent = clock((performance.now() - began) / 1000)), 1000);
    holder.replaceChildren(this.#bar, this.#text, this.#time);
    holder.hidden = false;
    this.show({ text });
  }

  // `share` runs from 0 to 1, and is absent if it is not known.
  show({ text, share }) {
    this.#text.textContent = text;
    if (Number.isFinite(share)) this.#bar.value = share;
    else this.#bar.removeAttribute("value");
  }

  end() {
    clearInterval(this.#timer);
    this.#holder.hidden = true;
  }
}

// Puts the server's counts into words. `piece` names what the files are cut into.
export function described({ waiting, pieces, pieces_read, tokens, tokens_read, tokens_written }, piece) {
  if (tokens_written) return { text: "Writing…" };
  if (waiting) return { text: "Waiting for the model…" };
  if (pieces_read === pieces) return { text: "Reading the text…", share: tokens_read / tokens };
  if (pieces === 1) return { text: "Reading the file…" };
  return { text: `Reading ${piece} ${pieces_read + 1} of ${pieces}…`, share: pieces_read / pieces };
}
