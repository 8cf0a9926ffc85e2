// The server's models for each mode, and which of them is chosen. A model is
// { name, kinds, context, is_loaded }.
import { servedModels } from "./api.js";
import { $, element } from "./dom.js";

const choiceKey = (mode) => `glisk-model-${mode}`;
const shortName = (name) => name.split("/").findLast(Boolean);
let served = { models: {} };

// Returns the modes, of which the first is what the server's first model was made for.
export async function fetchModes() {
  served = await servedModels();
  $("#model").textContent = shortName(served.name);
  return served.modes;
}

export function modelFor(mode) {
  const models = served.models[mode] ?? [];
  return models.find(({ name }) => name === sessionStorage.getItem(choiceKey(mode))) ?? models[0];
}

// Names the mode's model in the header, as a choice if there are several.
export function showModelOf(mode, onChange) {
  const models = served.models[mode];
  const { name } = modelFor(mode);
  const options = models.map((each) => element("option", { value: each.name }, shortName(each.name)));
  const choice = element("select", { ariaLabel: "Model" }, ...options);
  choice.value = name;
  choice.onchange = () => {
    sessionStorage.setItem(choiceKey(mode), choice.value);
    onChange?.();
  };
  $("#model").replaceChildren(models.length > 1 ? choice : shortName(name));
  $("#model").title = name;
}

// Has a status say so, if the request that is about to be made will have to wait for its model.
export async function announceLoading(mode, status) {
  if (!served.loads_on_request) return;
  served = await servedModels();
  const { name, is_loaded } = modelFor(mode);
  if (!is_loaded) status.show({ text: `Loading ${shortName(name)}…` });
}
