// Shows the view that the address names, and keeps it up to date.

import { api } from "./api.js";
import { h, update } from "./dom.js";
import { empty } from "./elements.js";
import * as curves from "./overview.js";
import * as pages from "./pages.js";
import { address, amend, arrive, leave, place } from "./place.js";
import * as review from "./review.js";

const VIEWS = { ...curves, ...pages, ...review };
const TABS = {
  overview: "Overview", runs: "Runs", rollouts: "Rollouts", compare: "Before and after",
  prompts: "Prompts", dropped: "Dropped", reviews: "Review",
};
const [main, nav, notice, picker, brand] =
  ["main", "nav", "#notice", "#run", ".brand"].map((name) => document.querySelector(name));
let latest = 0, loading = false, moved = true;

function signIn(message) {
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("agl-token", event.target.token.value.replace(/[^ -~]/g, "").trim());
    show();
  }
  const refused = sessionStorage.getItem("agl-token") !== null;
  return h("form.card.stack", { onsubmit }, h("h2", "Sign in"), h("p.dim", message),
    h(".line", h("input.wide", { name: "token", type: "password", label: "Token", placeholder: "AGL_TOKEN" }),
      h("button.primary", "Open")),
    refused && h("p.bad", { role: "alert" }, "That token is wrong."));
}

function showHeader(view, { run, runs }) {
  const current = ["rollout", "group"].includes(view) ? "rollouts" : view;
  const tabs = Object.entries(TABS).filter(([tab]) => tab !== "runs" || Object.keys(runs).length > 1);
  update(nav, tabs.map(([tab, text]) => h("a", { href: address(tab), "aria-current": tab === current && "page" }, text)));
  // By name: the store's order changes as runs take turns.
  const options = Object.entries(runs).sort((a, b) => a[1].localeCompare(b[1]));
  update(picker, options.map(([value, name]) => h("option", { key: value, value }, name)));
  Object.assign(picker, { value: run, hidden: !options.length });
  brand.href = address("overview");
}

async function content() {
  const { view: name, query } = place(), view = Object.hasOwn(VIEWS, name) ? name : "overview";
  try {
    const data = await api(`api/${view}?${new URLSearchParams(query)}`);
    return () => {
      if (data.run && !query.run) amend({ run: data.run }, { refresh: false });
      showHeader(view, data);
      return VIEWS[view](data, place().query);
    };
  } catch (error) {
    if (error.status === 401) return () => signIn(error.message);
    if (error.status < 500) return () => empty(error.message);
    throw error;
  }
}

// The one way in which any view is drawn, on arriving and on every refresh.
async function show() {
  const ticket = ++latest;
  loading = true;
  try {
    const draw = await content();
    if (ticket !== latest) return;
    if (moved) main.replaceChildren();
    update(main, draw());
    if (moved) arrive();
    [moved, notice.hidden, main.dataset.shown] = [false, true, location.hash];
  } catch (error) {
    if (error.name !== "NoAnswer") throw error;
    Object.assign(notice, { hidden: false, textContent: `The server does not answer (${error.message}). Trying again.` });
  } finally {
    if (ticket === latest) loading = false;
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.querySelector("#theme").textContent = theme === "dark" ? "Light" : "Dark";
}

document.querySelector("#theme").onclick = () => {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  localStorage.setItem("agl-theme", theme);
  setTheme(theme);
};
picker.onchange = () => location.hash = address("overview", { run: picker.value });
addEventListener("popstate", () => {
  leave();
  moved = true;
  show();
});
addEventListener("changed", show);
setTheme(localStorage.getItem("agl-theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
show();
setInterval(() => document.hidden || loading || show(), 2000);
