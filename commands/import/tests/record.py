"""`record.py TOOL URL FOLDER` runs one agent under a tool's SDK, which writes its traces there."""

import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

import openai

TOOL, URL, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
SYSTEM = "You track parcels."
TURNS = ["Where is parcel 17? I am ann@example.com.", "Danke schön! Is it late?"]
SCHEMA = {"type": "object", "properties": {"parcel": {"type": "integer"}}, "required": ["parcel"]}
FUNCTION = {"name": "track", "description": "Find a parcel.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SCORE = {"name": "helpful", "value": 0.75, "comment": "Quick."}


def track(parcel):
    return f"Parcel {parcel} is in Köln."


def converse(create, turn=lambda function: function):
    """Each turn is a trace of its own, as in a web service."""
    messages = [{"role": "system", "content": SYSTEM}]

    @turn
    def answer(text):
        messages.append({"role": "user", "content": text})
        while True:
            reply = create(model="m", messages=list(messages), tools=TOOLS).choices[0].message
            messages.append(reply.model_dump(exclude_none=True))
            if not reply.tool_calls:
                return reply.content
            for call in reply.tool_calls:
                result = track(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    for text in TURNS:
        answer(text)


def converse_by_responses(client):
    items = []
    for text in TURNS:
        items.append({"role": "user", "content": text})
        while items[-1].get("role") != "assistant":
            tools = [{"type": "function", **FUNCTION}]
            reply = client.responses.create(
                model="m", instructions=SYSTEM, input=list(items), tools=tools
            )
            for item in reply.output:
                items.append(item.model_dump(exclude_none=True))
                if item.type == "function_call":
                    output = {
                        "call_id": item.call_id,
                        "output": track(**json.loads(item.arguments)),
                    }
                    items.append({"type": "function_call_output", **output})


def converse_by_anthropic(create):
    messages = []
    tools = [{"name": "track", "description": FUNCTION["description"], "input_schema": SCHEMA}]
    for text in TURNS:
        messages.append({"role": "user", "content": text})
        while messages[-1]["role"] == "user":
            reply = create(
                model="m", max_tokens=99, system=SYSTEM, messages=list(messages), tools=tools
            )
            messages.append({"role": "assistant", "content": reply.to_dict()["content"]})
            for block in reply.content:
                if block.type == "tool_use":
                    result = {"tool_use_id": block.id, "content": track(**block.input)}
                    messages.append(
                        {"role": "user", "content": [{"type": "tool_result", **result}]}
                    )


def converse_by_langchain(*callbacks):
    from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    model, messages = ChatOpenAI(model="m", base_url=URL).bind_tools(TOOLS), [SystemMessage(SYSTEM)]
    for text in TURNS:
        messages.append(HumanMessage(text))
        while messages[-1].type != "ai":
            messages.append(model.invoke(list(messages), {"callbacks": list(callbacks)}))
            for call in messages[-1].tool_calls:
                messages.append(ToolMessage(track(**call["args"]), tool_call_id=call["id"]))


def client():
    return openai.OpenAI(base_url=URL)


def anthropic_client():
    import anthropic

    return anthropic.Anthropic(base_url=URL.removesuffix("/v1"), api_key="not-a-key")


def write(name, lines):
    (FOLDER / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def file_exporter(name):
    from opentelemetry.exporter.otlp.json.file import FileSpanExporter

    return FileSpanExporter(FOLDER / name)


def traced_by(instrumentor, name, run=lambda: converse(client().chat.completions.create), **config):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    provider = TracerProvider()
    with (FOLDER / f"{name}-console.json").open("w", encoding="utf-8") as console:
        for exporter in (file_exporter(f"{name}.jsonl"), ConsoleSpanExporter(out=console)):
            provider.add_span_processor(SimpleSpanProcessor(exporter))
        instrumentor.instrument(tracer_provider=provider, **config)
        run()
        instrumentor.uninstrument()
        provider.shutdown()


def opentelemetry():
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor

    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = sys.argv[4]
    traced_by(OpenAIInstrumentor(), "chat")
    traced_by(OpenAIInstrumentor(), "responses", lambda: converse_by_responses(client()))


def openinference():
    from openinference.instrumentation import TraceConfig
    from openinference.instrumentation.openai import OpenAIInstrumentor

    traced_by(OpenAIInstrumentor(), "chat")
    traced_by(OpenAIInstrumentor(), "responses", lambda: converse_by_responses(client()))
    hidden = TraceConfig(hide_inputs=True, hide_outputs=True)
    traced_by(OpenAIInstrumentor(), "hidden", config=hidden)


def langfuse():
    """Only its server stores observations. Here the SDK's API class holds each span's fields."""
    from langfuse import Langfuse, observe
    from langfuse.api import NumericScoreV3, ObservationV2
    from langfuse.langchain import CallbackHandler
    from langfuse.openai import openai as traced
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    memory = InMemorySpanExporter()
    sdk = Langfuse(public_key="pk", secret_key="sk", base_url=URL, span_exporter=memory)

    def observation(span):
        own = {k.removeprefix("langfuse.observation."): v for k, v in span.attributes.items()}
        return ObservationV2(
            id=f"{span.context.span_id:016x}",
            trace_id=f"{span.context.trace_id:032x}",
            parent_observation_id=span.parent and f"{span.parent.span_id:016x}",
            project_id="p",
            start_time=datetime.fromtimestamp(span.start_time / 1e9, UTC),
            type=own["type"].upper(),
            input=own.get("input"),
            output=own.get("output"),
            model_parameters=own.get("model.parameters"),
        )

    for name, run in {
        "chat": lambda: converse(traced.OpenAI(base_url=URL).chat.completions.create, observe()),
        "responses": lambda: converse_by_responses(traced.OpenAI(base_url=URL)),
        "langchain": lambda: converse_by_langchain(CallbackHandler()),
    }.items():
        memory.clear()
        run()
        sdk.flush()
        file_exporter(f"{name}-spans.jsonl").export(spans := memory.get_finished_spans())
        write(f"{name}.jsonl", (observation(span).json() for span in spans))
        subject = {"kind": "trace", "id": f"{spans[-1].context.trace_id:032x}"}
        fields = {"id": name, "project_id": "p", "source": "API", "environment": "default"}
        fields |= dict.fromkeys(("timestamp", "created_at", "updated_at"), datetime.now(UTC))
        score = NumericScoreV3(**fields, **SCORE, subject=subject)
        write(f"{name}.scores", [score.json()])


def langsmith():
    import pandas
    from langchain_core.tracers.langchain import LangChainTracer
    from langsmith import Client, schemas, traceable, tracing_context
    from langsmith._internal._serde import dumps_json
    from langsmith.wrappers import wrap_anthropic, wrap_openai

    runs = {}

    class Recording(Client):
        """Keeps what would be sent to the server."""

        def create_run(self, **fields):
            runs[str(fields["id"])] = json.loads(dumps_json(fields))

        def update_run(self, run_id, **fields):
            runs[str(run_id)] |= {k: v for k, v in json.loads(dumps_json(fields)).items() if v}

    sdk = Recording(api_url=URL, api_key="not-a-key", auto_batch_tracing=False, info={})
    for name, run in {
        "chat": lambda: converse(wrap_openai(client()).chat.completions.create, traceable),
        "responses": lambda: converse_by_responses(wrap_openai(client())),
        "anthropic": lambda: converse_by_anthropic(
            wrap_anthropic(anthropic_client()).messages.create
        ),
        "langchain": lambda: converse_by_langchain(LangChainTracer(client=sdk)),
    }.items():
        runs.clear()
        with tracing_context(enabled=True, client=sdk):
            run()
        lines = [schemas.Run(**fields).model_dump_json() for fields in runs.values()]
        write(f"{name}.jsonl", lines)
        fields = dict(zip(("key", "score", "comment"), SCORE.values(), strict=True))
        fields |= dict.fromkeys(("created_at", "modified_at"), datetime.now(UTC))
        last = list(runs.values())[-1]
        feedback = schemas.Feedback(id=uuid4(), run_id=last["id"], trace_id=None, **fields)
        write(f"{name}.scores", [feedback.model_dump_json()])
        # As in a bulk export, a column of objects holds JSON text.
        table = pandas.DataFrame(map(json.loads, lines))
        table = table.map(lambda cell: json.dumps(cell) if isinstance(cell, dict | list) else cell)
        table["start_time"] = pandas.to_datetime(table["start_time"])
        table.to_parquet(FOLDER / f"{name}.parquet")


def mlflow():
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    os.environ["MLFLOW_ENABLE_ASYNC_TRACE_LOGGING"] = "false"
    import mlflow

    mlflow.set_tracking_uri((FOLDER / "mlruns").as_uri())
    mlflow.openai.autolog()
    mlflow.anthropic.autolog()
    for name, run in {
        "chat": lambda: converse(client().chat.completions.create, mlflow.trace),
        "responses": lambda: converse_by_responses(client()),
        "anthropic": lambda: converse_by_anthropic(anthropic_client().messages.create),
    }.items():
        mlflow.set_experiment(name)
        run()
        last = mlflow.get_last_active_trace_id()
        mlflow.log_feedback(trace_id=last, name="helpful", value=0.75, rationale="Quick.")
        write(
            f"{name}.jsonl", (each.to_json() for each in mlflow.search_traces(return_type="list"))
        )


def log():
    def logged(name, create):
        def call(**request):
            response = create(**request)
            with (FOLDER / name).open("a") as file:
                print(json.dumps({"request": request, "response": response.to_dict()}), file=file)
            return response

        return call

    converse(logged("chat.jsonl", client().chat.completions.create))
    converse_by_anthropic(logged("anthropic.jsonl", anthropic_client().messages.create))


globals()[TOOL]()
