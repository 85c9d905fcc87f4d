// The server's token, which every tab of this browser shares until someone signs out.

import { TOKEN } from "./api.js";
import { h } from "./dom.js";

export const hasToken = () => localStorage.getItem(TOKEN) !== null;

export function signOut() {
  localStorage.removeItem(TOKEN);
  dispatchEvent(new Event("changed"));
}

export function signIn(message) {
  function onsubmit(event) {
    event.preventDefault();
    localStorage.setItem(TOKEN, event.target.token.value.replace(/[^ -~]/g, "").trim());
    dispatchEvent(new Event("changed"));
  }
  return h("form.card.stack", { onsubmit }, h("h2", "Sign in"), h("p.dim", message),
    h(".line", h("input.wide", { name: "token", type: "password", label: "Token", placeholder: "AGL_TOKEN" }),
      h("button.primary", "Open")),
    hasToken() && h("p.bad", { role: "alert" }, "That token is wrong."));
}
