// Where the reader is. The view, the run, filters and zoom are in the address.
// Scroll, focus and typed text are remembered for each entry of the history.

const left = new Map();
let entry;

export function place() {
  const [view, search] = location.hash.slice(1).split("?");
  return { view, query: Object.fromEntries(new URLSearchParams(search)) };
}

export function address(view, query = {}) {
  const given = Object.entries({ run: place().query.run, ...query }).filter(([, value]) => value || value === 0);
  return `#${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

// Changes the address in place: Back still leads to the page before.
export function amend(changes, { refresh = true } = {}) {
  const { view, query } = place();
  history.replaceState(history.state, "", address(view || "overview", { ...query, ...changes }));
  if (refresh) dispatchEvent(new Event("changed"));
}

export function leave() {
  const fields = [...document.querySelectorAll("main input[id]")];
  const typed = fields.map((field) => [field.id, field.value]);
  if (entry) left.set(entry, { ...left.get(entry), typed });
  entry = null;
}

export function arrive() {
  if (!history.state) history.replaceState(Math.random(), "");
  const { typed = [], focus, scroll = 0 } = left.get(history.state) ?? {};
  for (const [id, value] of typed) Object.assign(document.getElementById(id) ?? {}, { value });
  document.getElementById(focus)?.focus({ preventScroll: true });
  scrollTo(0, scroll);
  entry = history.state;
}

const note = (state) => entry === history.state && left.set(entry, { ...left.get(entry), ...state });
history.scrollRestoration = "manual";
addEventListener("scroll", () => note({ scroll: scrollY }));
addEventListener("focusin", ({ target }) => target.matches("main input[id]") && note({ focus: target.id }));
