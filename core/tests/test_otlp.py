import json
import re
import sys

import pytest
import services
from google.protobuf import json_format
from harness import ModelServer, Stored, evaluate, post, wait_until
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import agl

# Nothing of AGL: a stock SDK, set up by its usual variables.
PROGRAM = """
import json, os, sys, urllib.request
from opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter({arguments})))
tracer, task = provider.get_tracer("mine"), json.load(sys.stdin)
for name in ("plan", "act"):
    with tracer.start_as_current_span(f"invoke_agent {{name}}", attributes={{"tags": ["a", "b"]}}):
        body = json.dumps({{"messages": [{{"role": "user", "content": name}}]}}).encode()
        key = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        urllib.request.urlopen(urllib.request.Request(url, body, key)).read()
tracer.start_span("style", attributes={{"agl.reward": 0.25, "agl.agent": "plan"}}).end()
tracer.start_span("outcome", attributes={{"agl.reward": task["reward"]}}).end()
"""


def check_rewards(stored):
    assert [(r.reward, r.reason) for r in stored.rollouts] == [
        (2, None),
        (None, "reward_not_a_number"),
    ]
    calls = stored.trajectories[0].triplets
    assert [(call.agent, call.reward) for call in calls] == [("plan", 2.25), ("act", 2)]
    assert [span.attributes["tags"] for span in stored.spans[0] if span.kind == "agent"] == [
        ["a", "b"]
    ] * 2


def command(tmp_path, protocol, arguments=""):
    (tmp_path / "program.py").write_text(PROGRAM.format(protocol=protocol, arguments=arguments))
    return {"command": f"{sys.executable} {tmp_path / 'program.py'}", "reward": "otlp"}


TASKS = [{"reward": 2}, {"reward": "good"}]


def test_a_stock_sdk_reports_spans_and_rewards_over_http(server, tmp_path):
    check_rewards(evaluate(None, server, tmp_path, TASKS, **command(tmp_path, "http")))


def test_over_grpc_too_and_the_server_exports_them(tmp_path):
    with ModelServer() as collector:
        collector.script = lambda body: {}
        flags = ("--grpc-port", 0, "--otlp-export", collector.url.removesuffix("/v1"))
        with services.agl_server(tmp_path, None, *flags) as server:
            wait_until(lambda: "gRPC" in server.log.read_text())
            port = re.search(r"gRPC on port (\d+)", server.log.read_text())[1]
            program = command(tmp_path, "grpc", f"'http://127.0.0.1:{port}'")
            trainer = agl.Trainer(
                model="m", engine="scripted", server=server.url, run=tmp_path / "run", **program
            )
            trainer.evaluate(None, TASKS)
            check_rewards(Stored(tmp_path / "run"))
            wait_until(lambda: len(collector.bodies) == 2)
            check_grpc_refuses(port)
    export = json_format.ParseDict(collector.bodies[0], ExportTraceServiceRequest())
    names = sorted(span.name for span in export.resource_spans[0].scope_spans[0].spans)
    assert names == ["act", "chat", "chat", "outcome", "plan", "rollout", "style"]
    assert "token_ids" not in json.dumps(collector.bodies)


def check_grpc_refuses(port):
    import grpc

    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        send = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        for metadata in ((), (("authorization", "Bearer agl-guess"),)):
            with pytest.raises(grpc.RpcError) as refusal:
                send(b"", metadata=metadata)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_json_is_taken_and_can_never_pass_for_a_model_call(server, tmp_path):
    def agent(task, llm):
        attributes = [{"key": "kind", "value": {"stringValue": "model"}}]
        attributes += [{"key": "said", "value": {"stringValue": llm.api_key}}]
        span = {"spanId": "AB" * 8, "name": "chat", "kind": 3, "attributes": attributes}
        span |= {"status": {"code": 2, "message": "failed"}}
        for export, status in (([span], 200), ([span], 200), ([{"spanId": "?"}], 400), (7, 400)):
            body = {"resourceSpans": [{"scopeSpans": [{"spans": export}]}]}
            assert post(llm, body, path="/traces")[0] == status
        return 1

    stored = evaluate(agent, server, tmp_path)
    (span,) = [span for span in stored.spans[0] if span.name == "chat"]
    assert (span.kind, span.error, span.attributes["said"]) == ("span", "failed", "[key]")
    assert (stored.result.succeeded, stored.triplets) == (1, [])
