"""Moving about the dashboard, and reading it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

_PROBLEMS = """() => {
  const main = document.querySelector("main");
  return [
    main.querySelector("img:not(.picture), script") && "a trace became HTML",
    !document.querySelector("#notice").hidden && "the server does not answer",
    document.documentElement.scrollWidth > innerWidth && "the page is too wide",
    main.innerText.match(/undefined|\\[object|NaN/)?.[0],
  ].filter(Boolean);
}"""


def beside_the_browser(function, *args):
    """For a function that starts an event loop: this thread runs the browser's."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def shown(page, name=None):
    """The view, once it is drawn for the present address."""
    page.wait_for_function("() => document.querySelector('main').dataset.shown === location.hash")
    assert page.evaluate(_PROBLEMS) == []
    if name and (folder := os.environ.get("AGL_SCREENSHOTS")):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
    return page.locator("main")


def go(page, view, name=None):
    """As if its address were typed, even if that is the present one."""
    page.evaluate(
        """(view) => {
          document.querySelector("main").dataset.shown = "old";
          history.pushState(null, "", `#${view}`);
          dispatchEvent(new Event("popstate"));
        }""",
        view,
    )
    return shown(page, name)


def click(page, text, name=None):
    before = page.url
    page.get_by_role("link", name=text).first.click()
    page.wait_for_url(lambda url: url != before)
    return shown(page, name)


def tab(page, text, name=None):
    page.locator("nav").get_by_text(text).click()
    expect(page.locator("nav [aria-current]")).to_have_text(text)
    return shown(page, name)


def refresh(page):
    """Has the page draw itself again now, as it does every two seconds."""
    page.evaluate("document.querySelector('main').dataset.shown = 'old'")
    page.evaluate("dispatchEvent(new Event('changed'))")
    return shown(page)


def column(page, heading):
    return page.locator(f"td[data-label='{heading}']")


def search(page, text):
    """The ids of the rollouts that a search lists."""
    page.get_by_role("searchbox").fill(text)
    return shown(page).locator("tbody tr").evaluate_all("all => all.map(row => row.dataset.key)")


def found(page):
    return int(re.sub(r"\D", "", shown(page).locator("h1 + p").inner_text()))


def tile(page, label):
    return page.locator(f".tiles > [data-key='{label}']")
