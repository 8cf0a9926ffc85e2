// Shows a question and its answer. store.js has the fields of a turn.
import { sentFile } from "./attachment.js";
import { copyButton, count, element, following, refill } from "./dom.js";
import { rendered } from "./markdown.js";

const ENDINGS = {
  stopped: "Stopped.",
  interrupted: "This answer was interrupted.",
  length: "This answer was cut off at the model’s limit.",
};

const seconds = (value) => `${value.toFixed(value < 1 ? 2 : 1)} s`;

function timing({ usage, metrics }, context) {
  const known = Math.max(0, metrics.pieces - metrics.pieces_encoded);
  const rate = metrics.generate_seconds && (usage.completion_tokens - 1) / metrics.generate_seconds;
  const rows = [
    metrics.pieces && ["Opening files", metrics.fetch_seconds + metrics.media_seconds, ""],
    metrics.pieces && ["Taking them in", metrics.tower_seconds, `${count(metrics.pieces, "part")}, ${known} remembered`],
    ["Reading the chat", metrics.prefill_seconds, `${count(usage.prompt_tokens, "token")}, ${usage.prompt_tokens_details.cached_tokens} remembered`],
    ["Writing", metrics.generate_seconds, count(usage.completion_tokens, "token") + (rate ? `, ${rate.toFixed(0)} a second` : "")],
  ];
  const row = ([name, time, detail]) => element("tr", {}, ...[name, seconds(time), detail].map((text) => element("td", {}, text)));
  const terms =
    "A token is a short word, or a piece of a word or picture. " +
    `The model holds ${context.toLocaleString("en")} at once. Files are read in parts, such as a picture’s tiles.`;
  return element(
    "details",
    { className: "timing" },
    element("summary", {}, `Began after ${seconds(metrics.first_token_seconds)}`),
    element("table", {}, ...rows.filter(Boolean).map(row)),
    element("p", {}, terms),
  );
}

export class TurnView {
  status = element("div", { className: "status", role: "status", hidden: true });
  #reasoning = element("details", { className: "thoughts" }, element("summary", {}, "Reasoning"), element("p", {}));
  #text = element("div", { className: "text markdown" });
  #tools = element("div", { className: "tools" });
  #reply = element("article", { className: "assistant", ariaBusy: "true" }, this.#reasoning, this.#text, this.status, this.#tools);
  #frame = null;
  #turn;

  constructor(turn) {
    const asked = element("article", { className: "user" }, ...turn.attachments.map(sentFile), element("p", {}, turn.question));
    const dropped = element("p", { className: "note dropped-note" }, "Dropped to make room: the model no longer sees this.");
    this.node = element("div", { className: "turn" }, dropped, asked, this.#reply);
    this.#turn = turn;
    this.#draw();
  }

  #draw() {
    const { answer, reasoning, dropped } = this.#turn;
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.node.classList.toggle("dropped", dropped);
    this.#reasoning.hidden = !reasoning;
    this.#reasoning.lastChild.textContent = reasoning;
    this.#text.replaceChildren(rendered(answer));
  }

  // Redraws the turn at the next animation frame.
  update() {
    this.#frame ??= requestAnimationFrame(() => following(() => this.#draw()));
  }

  resume() {
    this.#tools.replaceChildren();
    this.#reply.ariaBusy = "true";
  }

  finish(context) {
    const { answer, ending, metrics } = this.#turn;
    const note = ENDINGS[ending] ?? (answer ? "" : "The model wrote nothing.");
    const tools = [answer && copyButton(answer), note && element("span", {}, note), metrics && timing(this.#turn, context)];
    this.#draw();
    this.#tools.replaceChildren(...tools.filter(Boolean));
    this.#reply.ariaBusy = "false";
  }

  remove() {
    refill(this.node);
    this.node.remove();
  }
}
