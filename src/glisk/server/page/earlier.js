// The list of earlier chats.
import { $, button, element } from "./dom.js";
import { chats, deleteChat } from "./store.js";

// `onOpen` and `onDelete` are given a chat's id.
export async function showEarlierChats(problems, { onOpen, onDelete }) {
  const dialog = $("#chats");

  function row({ id, title, time }) {
    const when = new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const open = button(element("span", { className: "name" }, title), null, { className: "open" });
    const remove = button("Delete", null, { className: "delete" });
    const item = element("li", {}, open, remove);
    open.append(element("span", { className: "note" }, when));
    open.onclick = () => {
      dialog.close();
      onOpen(id);
    };
    remove.onclick = async () => {
      if (!confirm(`Delete “${title.slice(0, 80)}” for good?`)) return;
      await deleteChat(id);
      item.remove();
      onDelete(id);
    };
    return item;
  }

  try {
    dialog.querySelector("ul").replaceChildren(...(await chats()).map(row));
    dialog.showModal();
  } catch {
    problems.show("This browser does not let the page keep chats.");
  }
}
