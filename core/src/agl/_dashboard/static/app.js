// Shows the view that the address names, and keeps it up to date.

import { api } from "./api.js";
import { address, empty, h } from "./elements.js";
import { overview } from "./overview.js";
import * as pages from "./pages.js";

const VIEWS = { overview, ...pages };
const TABS = { overview: "Overview", rollouts: "Rollouts", compare: "Before and after", prompts: "Prompts", dropped: "Dropped", reviews: "Review" };
const [main, nav, notice, runs] = ["main", "nav", "#notice", "#run"].map((name) => document.querySelector(name));
let shown, latest = 0;

function askForToken(message) {
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("agl-token", event.target.token.value.replace(/[^ -~]/g, "").trim());
    show();
  }
  return h("form.card.stack", { onsubmit }, h("h2", "Sign in"), h("p.dim", message),
    h(".line", h("input.wide", { name: "token", type: "password", label: "Token", placeholder: "AGL_TOKEN" }), h("button.primary", "Open")));
}

function fill(content) {
  const typed = [...main.querySelectorAll("input[id]")].map((input) => [input.id, input.value]);
  for (const plot of main.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
  main.replaceChildren(...h("", content).childNodes);
  for (const [id, value] of typed) Object.assign(document.getElementById(id) ?? {}, { value });
}

// A refresh leaves the page alone if nothing changed, or if the reader is busy with it.
async function show({ refresh = false } = {}) {
  const [name, search] = location.hash.slice(1).split("?"), ticket = ++latest;
  const view = Object.hasOwn(VIEWS, name) ? name : "overview", query = new URLSearchParams(search);
  const current = ["rollout", "group"].includes(view) ? "rollouts" : view;
  if (!refresh) {
    nav.replaceChildren(...Object.entries(TABS).map(([tab, text]) => h("a", { href: address(tab), ariaCurrent: tab === current ? "page" : null }, text)));
  }
  try {
    const text = await api(`api/${view}?${query}`);
    notice.hidden = true;
    const busy = main.contains(document.activeElement) && document.activeElement.matches("input, select")
      || main.querySelector("details[open]") || !getSelection().isCollapsed;
    if (ticket !== latest || (refresh && (text === shown || busy))) return;
    let afterwards;
    const data = JSON.parse(text), content = await VIEWS[view](data, Object.fromEntries(query), (work) => afterwards = work);
    if (ticket !== latest) return;
    runs.replaceChildren(...Object.entries(data.runs).map(([value, label]) => h("option", { value, selected: value === data.run }, label)));
    runs.hidden = !runs.length;
    fill(content);
    await afterwards?.();
    shown = text;
  } catch (error) {
    if (ticket !== latest) return;
    if (!error.status) Object.assign(notice, { hidden: false, textContent: `The server does not answer (${error.message}). Trying again.` });
    else if (!refresh) fill(error.status === 401 ? askForToken(error.message) : empty(error.message));
  }
  main.dataset.shown = location.hash;
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.querySelector("#theme").textContent = theme === "dark" ? "Light" : "Dark";
}

document.querySelector("#theme").onclick = () => {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  localStorage.setItem("agl-theme", theme);
  setTheme(theme);
  show();
};
runs.onchange = () => location.hash = address("overview", { run: runs.value });
addEventListener("hashchange", () => show().then(() => scrollTo(0, 0)));
addEventListener("changed", () => show());
setTheme(localStorage.getItem("agl-theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));

await show();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, 2000));
  if (!document.hidden && main.dataset.shown === location.hash) await show({ refresh: true });
}
