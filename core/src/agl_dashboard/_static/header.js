// What stands above every view: the tabs, the run and its state.

import { h, update } from "./dom.js";
import { count, stateBadge } from "./elements.js";
import { address } from "./place.js";
import { hasToken, signOut } from "./signin.js";

const TABS = {
  overview: "Overview", runs: "Runs", rollouts: "Rollouts", tasks: "Tasks",
  prompts: "Prompts", dropped: "Dropped", reviews: "Review",
};
const [nav, picker, brand, stateSlot, ending, theme, leaving] =
  ["nav", "#run", ".brand", "#state", "#ending", "#theme", "#sign-out"].map((name) => document.querySelector(name));

function endingText({ state, since, error }) {
  const when = since && new Date(since).toLocaleString();
  if (state === "dead") return `This run is dead: its process vanished.${when ? ` It was last known to run at ${when}.` : ""}`;
  return state === "stopped" ? `This run stopped${when ? ` at ${when}` : ""}${error ? `: ${error}` : "."}` : "";
}

// With no data, as before signing in, it is bare.
export function showHeader(view, { run, runs, has_older: hasOlder, now } = {}) {
  const current = ["rollout", "group"].includes(view) ? "rollouts" : view;
  // By name: the store's order changes as runs take turns.
  const options = Object.entries(runs ?? {}).sort((a, b) => a[1].localeCompare(b[1]));
  const tabs = runs ? Object.entries(TABS).filter(([tab]) => tab !== "runs" || options.length > 1) : [];
  update(nav, tabs.map(([tab, text]) => h("a", { href: address(tab, { run }), "aria-current": tab === current && "page" }, text)));
  update(picker, [options.map(([value, name]) => h("option", { key: value, value }, name)),
    hasOlder && h("option", { disabled: true }, `${count(options.length)} runs are listed. Older ones open by their links.`)]);
  Object.assign(picker, { value: run, hidden: !options.length });
  update(stateSlot, now && stateBadge(now.state));
  update(ending, now && endingText(now));
  Object.assign(ending, { hidden: !ending.textContent, className: now?.state ?? "" });
  leaving.hidden = !(runs && hasToken());
  brand.href = address("overview", { run });
}

function setTheme(name) {
  document.documentElement.dataset.theme = name;
  theme.textContent = name === "dark" ? "Light" : "Dark";
}

theme.onclick = () => {
  const name = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  localStorage.setItem("agl-theme", name);
  setTheme(name);
};
picker.onchange = () => location.hash = address("overview", { run: picker.value });
leaving.onclick = signOut;
setTheme(localStorage.getItem("agl-theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
