"""One browser, and one run of each kind, for all the tests here."""

import contextlib
import signal
import types

import pytest
import services
from harness import agl_in_thread
from playwright.sync_api import expect

from . import runs
from .pages import go, shown

_SIZE = {"width": 1360, "height": 900}


# The browser runs an event loop in this thread, so it must end before any other test begins.
@pytest.fixture(scope="package")
def _window(program):
    problems = []
    expect.set_options(timeout=30_000)
    with services.browser(program("chromium")) as browser:
        context = browser.new_context(viewport=_SIZE)
        context.on("weberror", lambda error: problems.append(error.error))
        context.on(
            "request", lambda r: r.url.startswith("http://127.0.0.1:") or problems.append(r.url)
        )
        yield context.new_page(), problems


@pytest.fixture
def page(_window):
    """It fails the test on a script's error, on any other origin, and if a trace's script runs."""
    page, problems = _window
    problems.clear()
    yield page
    page.unroute_all()
    if page.viewport_size != _SIZE:
        page.set_viewport_size(_SIZE)
    assert not page.evaluate("window.attacked") and problems == []


@pytest.fixture(scope="package")
def _port():
    return services.free_port()


@pytest.fixture
def visit(page, _port):
    """Starts `agl ui` on the runs in these folders, and opens a view. Returns that view.

    The port stays the same, so that the page need not load again: that costs more than most tests.
    """
    with contextlib.ExitStack() as stack:

        def start(*folders, view="overview", name=None):
            stack.close()
            serving = agl_in_thread("ui", *(each / "run" for each in folders), port=_port)
            if page.url.startswith(url := f"{stack.enter_context(serving)}/ui/"):
                return go(page, view, name)
            page.goto(f"{url}#{view}")
            return shown(page, name)

        yield start


def _made(name, make):
    @pytest.fixture(scope="package", name=name)
    def fixture(tmp_path_factory):
        folder = tmp_path_factory.mktemp(name)
        return types.SimpleNamespace(folder=folder, run=folder / "run", made=make(folder))

    return fixture


def _train_and_evaluate(folder):
    runs.train_with_failures(folder)
    runs.evaluate(folder, [{"q": n, "new": n / 4} for n in range(3)])


finished = _made("finished", _train_and_evaluate)
evaluated_twice = _made("evaluated_twice", runs.evaluate_twice)
recorded = _made("recorded", runs.record_conversations)
killed = _made("killed", lambda at: runs.end_by_signal(at, signal.SIGKILL, "train"))
interrupted = _made("interrupted", lambda at: runs.end_by_signal(at, signal.SIGINT, "train"))
cut_short = _made("cut_short", lambda at: runs.end_by_signal(at, signal.SIGINT, "eval"))
