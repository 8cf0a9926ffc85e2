// The place that says what went wrong, and offers what can be done about it. Each mode has its own.
import { Failure, useKey } from "./api.js";
import { $, button, element } from "./dom.js";

const UNEXPECTED = "Something went wrong in this page. Reloading it may help.";
const contents = new Map(); // By mode.
let shownMode = null;

export function showProblemOf(mode) {
  shownMode = mode;
  $("#problem").replaceChildren(...(contents.get(mode) ?? []));
  $("#problem").hidden = !contents.has(mode);
}

// Returns an error's message, unless that is in the browser's own words.
export function wordsOf(error) {
  if (error instanceof Failure) return error.message.replace(/^the /, "The ");
  console.error(error);
  return UNEXPECTED;
}

export class Problems {
  #mode;

  constructor(mode) {
    this.#mode = mode;
  }

  clear() {
    contents.delete(this.#mode);
    showProblemOf(shownMode);
  }

  // `offers` maps each button's label to what it does.
  show(message, offers = {}) {
    const offered = ([label, act]) =>
      button(label, () => {
        this.clear();
        act();
      });
    contents.set(this.#mode, [element("p", {}, message), ...Object.entries(offers).map(offered)]);
    showProblemOf(shownMode);
  }

  // Shows an error, with Retry if that may help. A stop by the user is not an error.
  report(error, retry) {
    if (error.name === "AbortError") return;
    if (error.status === 401) this.#askForKey(retry);
    else this.show(wordsOf(error), error.mayPass ? { Retry: retry } : {});
  }

  #askForKey(retry) {
    const tried = $("#key").value;
    const advice = /["'‘’“”]/.test(tried) ? " It has quotation marks, which may have come along when it was copied." : "";
    if (tried) this.show(`That key was not accepted.${advice}`);
    $("#unlock").hidden = false;
    $("#key").focus();
    $("#key").select();
    $("#unlock").onsubmit = (event) => {
      event.preventDefault();
      useKey($("#key").value);
      $("#unlock").hidden = true;
      this.clear();
      retry();
    };
  }
}
