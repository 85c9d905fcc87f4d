"""What the tests share: a scripted model server, tiny models, and the command line."""

import asyncio
import base64
import contextlib
import inspect
import io
import json
import random
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import services

import agl
from agl._cli import main
from agl._cli.arguments import parse_arguments
from agl._contracts.triplets import read_trajectory, to_trajectory
from agl._storage.opening import make_store
from agl._storage.run_folder import RunFolder
from agl._training.blocking import run_to_end
from agl.plugin import Rollout, Span, StoredRun

ROOT = Path(__file__).parents[1]
APART = ("crewai", "semantic-kernel", "metagpt", "verifiers")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGL = [sys.executable, "-m", "agl"]


def vllm_reply(body, text=None, tool_calls=None):
    """A reply in vLLM's shape, which echoes the last message. Its tokens are bytes."""
    text = f"re: {body['messages'][-1]['content']}" if text is None else text
    prompt, ids = list(json.dumps(body["messages"]).encode()), [*text.encode(), 0]
    message = {"role": "assistant", "content": text}
    choices = [
        {
            "index": index,
            "message": message | ({"tool_calls": tool_calls} if tool_calls else {}),
            "finish_reason": "tool_calls" if tool_calls else "stop",
            "token_ids": ids,
            "logprobs": {"content": [{"logprob": -0.5} for _ in ids]},
        }
        for index in range(body.get("n", 1))
    ]
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids) * len(choices)}
    return {"choices": choices, "prompt_token_ids": prompt, "usage": usage}


class ModelServer(ThreadingHTTPServer):
    """Answers with `script(body)`: a reply, (status, reply) or (status, reply, headers)."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = vllm_reply
        self.bodies = []
        self.keys = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.append(self.headers["Authorization"])
        result = self.server.script(body)
        status, reply, *extra = result if isinstance(result, tuple) else (200, result)
        self.send_response(status)
        for header in dict(*extra).items():
            self.send_header(*header)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


def post(llm, body, headers=(), path="/chat/completions"):
    """A bare HTTP client. Returns the status and the JSON."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {llm.api_key}", **dict(headers)}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(llm.base_url + path, data, headers)
        ) as r:
            return r.status, json.load(r)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def say(text):
    return [{"role": "user", "content": text}]


def picture(seed=0, size=(24, 16), kind="png"):
    """A data URL of noise."""
    from PIL import Image

    pixels, file = random.Random(seed).randbytes(3 * size[0] * size[1]), io.BytesIO()
    Image.frombytes("RGB", size, pixels).save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def showing(url, text="What is this?"):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]


def ask(llm, text, **fields):
    status, reply = post(llm, {"messages": say(text), **fields})
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"]


def text_of(triplet):
    """The reply that `vllm_reply` encoded."""
    return bytes(triplet.response_ids[:-1]).decode()


def played(ending, story, number=0, choices=1):
    """A trajectory that ends with this reward, or fails for this reason.

    Its story holds an agent's name for each call, and (value, agent) for each emit_reward.
    """
    reply = {"token_ids": [2], "logprobs": [0.0], "finish_reason": "stop"}
    call = dict.fromkeys(("token_error", "temperature", "schema"))
    call |= {"messages": [], "prompt_ids": [1], "policy_version": 0, "choices": [reply] * choices}

    def span(at, event):
        if isinstance(event, str):
            return Span(str(at), "x", "", "model", at, at, agent=event, attributes=call)
        given = {"value": event[0], "agent": event[1]}
        return Span(str(at), "x", "", "reward", at, at, attributes=given)

    result = {"reason" if isinstance(ending, str) else "reward": ending}
    rollout = Rollout(f"{number} {ending} {story}", "run", {"n": number}, **result)
    return to_trajectory(rollout, [span(*each) for each in enumerate(story)])


class Stored:
    """Everything in a run folder's store."""

    def __init__(self, run):
        run_to_end(self._read(RunFolder.existing(Path(run))))
        self.triplets = [triplet for each in self.trajectories for triplet in each.triplets]

    async def _read(self, folder):
        store = make_store(folder.store_url)
        await store.open()
        self.rollouts = await store.scan(folder.id, limit=100_000)
        self.trajectories = [await read_trajectory(store, r) for r in self.rollouts]
        self.attempts = [await store.attempts(r.id) for r in self.rollouts]
        self.spans = [await store.spans(r.attempt_id) for r in self.rollouts]
        self.metrics = await store.metrics(folder.id)
        await store.close()


def summary(run):
    """What `agl status --json` prints."""

    async def read():
        async with StoredRun.open(Path(run)) as stored:
            return json.loads(json.dumps((await stored.reading()).summary()))

    return run_to_end(read())


def evaluate(agent, server, run, tasks=({},), **settings):
    """Evaluate against the scripted server. Returns what was stored, with `.result`."""
    trainer = agl.Trainer(model="scripted", endpoint=server.url, run=run / "run", **settings)
    result = trainer.evaluate(agent, list(tasks))
    stored = Stored(run / "run")
    stored.result = result
    return stored


def agent_file(folder, source):
    """Its `solve` may use `ask`, which costs a runner no further imports."""
    head = "import json, os, time, urllib.error, urllib.request, agl\nfrom pathlib import Path\n"
    helpers = "".join(map(inspect.getsource, (post, say, ask)))
    (folder / "agent.py").write_text(f"{head}{helpers}{source}")
    return f"{folder}/agent.py:solve"


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_agl(*args, cwd="."):
    """The `agl` command, in this process: a new one takes seconds to import torch."""
    args, out, err = list(map(str, args)), io.StringIO(), io.StringIO()
    with contextlib.chdir(cwd), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(args)
    return subprocess.CompletedProcess(args, code, out.getvalue(), err.getvalue())


def spawn_agl(*args, cwd=None, env=None):
    """The `agl` command, as a program."""
    command = [*AGL, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, cwd=cwd, env=env)


@contextlib.contextmanager
def agl_in_thread(*args, port=None):
    """A command that serves HTTP, such as `agl host`, in this process. Yields its URL."""
    parsed = parse_arguments([*map(str, args), "--port", str(port := port or services.free_port())])
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    with ThreadPoolExecutor(1) as pool:
        task = (loop := runner.get_loop()).create_task(parsed.plugin.run(parsed))
        running = pool.submit(loop.run_until_complete, asyncio.wait([task]))
        try:
            wait_until(lambda: task.result() if task.done() else services.listens(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            loop.call_soon_threadsafe(task.cancel)
            running.result()
            pool.submit(runner.close).result()  # this thread may run a browser's event loop


def python_of(adapter):
    """The interpreter of the environment that holds this adapter."""
    return str(ROOT / ".envs" / adapter / "bin/python") if adapter in APART else sys.executable


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


def save_tiny_model(folder, architecture, **config):
    """A real architecture with random weights, whose tokens are bytes."""
    from agl_engine_torch._conformance import model

    return model(folder, architecture, **config)


BANDIT = "agl_conformance._suites.bandit:Bandit"


def fit_bandit(agent, folder, tasks=None, val=None, **settings):
    """Train a model that says a, b, c or d. Returns what was stored, with `.result`."""
    usual = {"engine": BANDIT, "model": f"bandit in {folder}", "steps": 2, "adapters": []}
    trainer = agl.Trainer(run=folder / "run", **usual | settings)
    result = trainer.fit(agent, tasks or [{"id": n} for n in range(4)], val)
    stored = Stored(folder / "run")
    stored.result = result
    return stored


def wants_b(task, llm):
    return float(ask(llm, "Pick a letter.") == task.get("wanted", "b"))
