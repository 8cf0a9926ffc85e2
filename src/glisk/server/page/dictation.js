// Dictation into the chat's draft.
import { transcribe } from "./api.js";
import { insert } from "./composer.js";
import { $ } from "./dom.js";
import { Recorder } from "./microphone.js";
import { announceLoading, modelFor } from "./models.js";
import { Status } from "./status.js";

// Returns the recorder, whose button shows only if the server has a model that hears.
export function startDictation(problems) {
  const form = $("#composer");

  async function write(file) {
    const status = new Status(form.querySelector(".writing"), "Writing it down…");
    try {
      let text = "";
      await announceLoading("speech", status);
      for await (const { segment } of transcribe(file, { model: modelFor("speech").name })) text += segment?.text ?? "";
      if (text) insert(text.trim());
      else problems.show("No speech was heard.");
    } catch (error) {
      problems.report(error, () => write(file));
    }
    status.end();
  }

  form.elements.record.hidden = !modelFor("speech");
  return new Recorder(form, problems, { labels: ["Dictate", "Finish"], onFile: write });
}
