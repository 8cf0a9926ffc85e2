// The place that says what went wrong, and offers what can be done about it.
import { useKey } from "./api.js";
import { $, button, element } from "./dom.js";

export function clearProblem() {
  $("#problem").hidden = true;
  $("#problem").replaceChildren();
}

// `offers` maps each button's label to what it does.
export function showProblem(message, offers = {}) {
  const buttons = Object.entries(offers).map(([label, act]) =>
    button(label, () => {
      clearProblem();
      act();
    }),
  );
  $("#problem").hidden = false;
  $("#problem").replaceChildren(element("p", {}, message), ...buttons);
}

function askForKey(retry) {
  const tried = $("#key").value;
  const advice = /["'‘’“”]/.test(tried) ? " It has quotation marks, which may have come along when it was copied." : "";
  if (tried) showProblem(`That key was not accepted.${advice}`);
  $("#unlock").hidden = false;
  $("#key").focus();
  $("#key").select();
  $("#unlock").onsubmit = (event) => {
    event.preventDefault();
    useKey($("#key").value);
    $("#unlock").hidden = true;
    clearProblem();
    retry();
  };
}

// Shows an error, with Retry if that may help. A stop by the user is not an error.
export function report(error, retry) {
  if (error.name === "AbortError") return;
  if (error.status === 401) askForKey(retry);
  else showProblem(error.message.replace(/^the /, "The "), error.mayPass ? { Retry: retry } : {});
}
