// Shows the view that the address names, and keeps it up to date.

import { api } from "./api.js";
import { update } from "./dom.js";
import { dropped } from "./dropped.js";
import { empty } from "./elements.js";
import { showHeader } from "./header.js";
import { overview } from "./overview.js";
import { amend, arrive, leave, place } from "./place.js";
import { prompts } from "./prompts.js";
import { cardsInUse, reviews } from "./review.js";
import { group, rollout } from "./rollout.js";
import { rollouts } from "./rollouts.js";
import { runs } from "./runs.js";
import { signIn } from "./signin.js";
import { tasks } from "./tasks.js";

const VIEWS = { overview, runs, rollouts, rollout, group, tasks, prompts, dropped, reviews };
const [main, notice] = ["main", "#notice"].map((name) => document.querySelector(name));
let latest = 0, moved = true, due = 0;

const read = (view, query) => api(`api/${view}?${new URLSearchParams(query)}`);

// The data of the header, and what draws the view.
async function content(view, query) {
  try {
    const data = await read(view, view === "reviews" && !moved ? { ...query, keep: cardsInUse() } : query);
    return [data, () => {
      if (data.run && !query.run) amend({ run: data.run }, { refresh: false });
      return VIEWS[view](data, place().query);
    }];
  } catch (error) {
    if (error.status === 401) return [undefined, () => signIn(error.message)];
    if (!(error.status < 500)) throw error;
    // The tabs must still lead somewhere, even if it is the run that was not found.
    const header = await read("header", { run: query.run ?? "" }).catch(() => read("header", {})).catch(() => undefined);
    return [header, () => empty(error.message)];
  }
}

// The one way in which any view is drawn, on arriving and on every refresh.
async function show() {
  const ticket = ++latest, { view: name, query } = place(), view = Object.hasOwn(VIEWS, name) ? name : "overview";
  const began = performance.now();
  due = Infinity;
  try {
    const [header, draw] = await content(view, query);
    if (ticket !== latest) return;
    if (moved) main.replaceChildren();
    update(main, draw());
    showHeader(view, header);
    if (moved) arrive();
    [moved, notice.hidden, main.dataset.shown] = [false, true, location.hash];
  } catch (error) {
    if (error.name !== "NoAnswer") throw error;
    Object.assign(notice, { hidden: false, textContent: `The server does not answer (${error.message}). Trying again.` });
  } finally {
    // A view that is slow to read refreshes less often, and leaves the store to the run.
    if (ticket === latest) due = began + 3 * (performance.now() - began);
  }
}

addEventListener("popstate", () => {
  leave();
  moved = true;
  show();
});
addEventListener("changed", show);
show();
setInterval(() => document.hidden || performance.now() < due || show(), 2000);
