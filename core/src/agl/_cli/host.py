"""`agl host`: serves a run's model to the unchanged agent."""

import argparse
import asyncio
import contextlib
import logging
import sys
from pathlib import Path

from agl._contracts.capabilities import Renders
from agl._contracts.chat import ChatRequest
from agl._contracts.engine import Engine
from agl._contracts.errors import UsageError
from agl._contracts.rollouts import Resource
from agl._contracts.store import Store
from agl._gateway.budget import Meter
from agl._gateway.conversations import Conversations
from agl._gateway.hosting import Host, HostedModel
from agl._gateway.recorder import Recorder
from agl._gateway.service import HTTPService
from agl._storage.activity import recorded_activity
from agl._storage.lineage import locate, resolve_model, resolve_pins, resolve_prompts
from agl._storage.opening import open_store
from agl._storage.release_choice import model_to_use
from agl._storage.run_folder import RunFolder
from agl._training.config import fold_dotted, parse_assignment
from agl._training.inheritance import with_inherited
from agl._training.plan import Plan

logger = logging.getLogger("agl")


class HostCommand:
    """serve a trained model to its agent"""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "model",
            metavar="RUN",
            help="a run folder, RUN@best, RUN@last, RUN@12, or any other model",
        )
        add(
            "--model",
            dest="answering",
            metavar="MODEL",
            help="put the run's lessons in front of this model, in place of its own",
        )
        add("--endpoint", metavar="URL", help="an OpenAI-compatible server that has the model")
        add("--host", default="127.0.0.1", help="any but loopback needs AGL_TOKEN")
        add("--port", type=int, default=4749, metavar="N", help="default: %(default)s")
        add(
            "--record",
            type=Path,
            metavar="DIR",
            help="keep the calls here, to reward and learn from",
        )
        add("--set", action="append", default=[], metavar="KEY=VALUE", help="one setting")

    async def run(self, args: argparse.Namespace) -> None:
        service, given = (
            HTTPService(args.host, args.port),
            fold_dotted(dict(map(parse_assignment, args.set))),
        )
        given |= {"endpoint": args.endpoint} if args.endpoint else {}
        values = with_inherited(given | {"model": args.model}, "host")
        plan, (chosen, _) = Plan(values), model_to_use(args.model)
        plan.pinned, plan.pins = {args.model: resolve_model(chosen)}, resolve_pins(args.model)
        if args.answering:
            plan.pinned[args.model] = resolve_model(args.answering)
            plan.pins = resolve_pins(args.answering)
        core, engine = plan.core, plan.engine(args.model, training=False)
        policies = plan.engine_options().model_dump().get("policies")
        model = HostedModel(
            _base_of(args.model),
            policies or [],
            resolve_prompts(chosen),
            core.val_temperature,
            core.max_tokens,
        )
        async with contextlib.AsyncExitStack() as stack:
            store, run = (
                await _open_recording(stack, args.record, core.engine_name, args.model)
                if args.record
                else (None, "")
            )
            unlimited = core.model_copy(update={"max_tokens": None, "max_calls": sys.maxsize})
            recorder = Recorder(store, unlimited, Meter(core.budget, core.token_budget))
            stack.push_async_callback(engine.close)
            logger.info("Loading %s", args.model)
            await engine.start()
            if policies == [] and _has_policies(engine):  # its base would answer every call
                raise UsageError(
                    f"{args.model} has several policies: name them with --set policies=A,B"
                )
            recorder.use(engine)
            routes = Host(model, recorder, Conversations(store, run)).routes(service)
            url = await stack.enter_async_context(service.serving(routes, args.port))
            logger.info(
                "Give the agent OPENAI_BASE_URL=%s/v1, or ANTHROPIC_BASE_URL=%s\n"
                "For real load, write the model with `agl export %s OUT`. Then start "
                "`vllm serve OUT`, or convert OUT with llama.cpp's convert_hf_to_gguf.py and "
                "start `llama-server -m FILE`.",
                *(url, url, args.model),
            )
            print(f"{url}/v1", flush=True)
            await asyncio.Event().wait()


def _base_of(model: str) -> str:
    """The base model of a run with several policies. For any other model, that model."""
    with contextlib.suppress(UsageError):  # the checkpoint that a run began with may be gone
        while (located := locate(model)) and located[0].record.get("settings", {}).get("policies"):
            model = located[0].record["settings"]["model"]
    return model


def _has_policies(engine: Engine) -> bool:
    request = ChatRequest([{"role": "user", "content": "?"}])
    reply = {"role": "assistant", "content": "!"}
    return isinstance(engine, Renders) and engine.encode(request, reply).policy is None


async def _open_recording(
    stack: contextlib.AsyncExitStack, path: Path, engine: str, model: str
) -> tuple[Store, str]:
    folder = stack.enter_context(RunFolder.locked(path))
    if folder.record.get("started") and not folder.record.get("hosted"):
        raise UsageError(f"{path} holds a run: give --record a folder of its own")
    store = await open_store(folder.store_url)
    stack.push_async_callback(store.close)
    await store.put_resource(folder.id, Resource("llm", "model", model))
    folder.update(started=True, hosted=True, engine=engine)
    await stack.enter_async_context(recorded_activity(store, folder.id))
    return store, folder.id
