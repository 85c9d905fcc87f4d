"""What can be checked of the deployment files with no container engine."""

import json
import os
import re
import shlex
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import kubernetes_validate
import services
import yaml
from harness import ROOT, ask, wait_until

import agl
from agl._cli.arguments import parse_arguments

DEPLOY = Path(__file__).parents[1]
MANIFESTS = [
    manifest
    for path in DEPLOY.glob("kubernetes/*.yaml")
    for manifest in yaml.safe_load_all(path.read_text())
]


def test_compose_accepts_its_file_and_asks_for_the_secrets(program):
    command = [
        program("docker-compose"),
        "-f",
        DEPLOY / "compose.yaml",
        "config",
        "--format",
        "json",
    ]
    secrets = dict.fromkeys(("AGL_TOKEN", "POSTGRES_PASSWORD", "GRAFANA_PASSWORD"), "x")
    config = json.loads(subprocess.check_output(command, env=os.environ | secrets))
    assert config["services"].keys() == {"agl-server", "postgres", "prometheus", "grafana"}
    volumes = [v for service in config["services"].values() for v in service.get("volumes", ())]
    assert [Path(v["source"]).is_file() for v in volumes if v["type"] == "bind"] == [True] * 4
    assert parse_arguments(config["services"]["agl-server"]["command"][1:]).host == "0.0.0.0"
    assert subprocess.run(
        command, capture_output=True, env=os.environ | secrets | {"AGL_TOKEN": ""}
    ).returncode


def test_the_manifests_fit_kubernetes_schemas_and_our_command_line():
    commands = []
    for manifest in MANIFESTS:
        spec = manifest["spec"]
        if manifest["kind"] == "RayJob":
            commands.append(shlex.split(spec["entrypoint"]))
            groups = [
                spec["rayClusterSpec"]["headGroupSpec"],
                *spec["rayClusterSpec"]["workerGroupSpecs"],
            ]
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}}
            checked = [pod | group["template"] for group in groups]
        else:
            checked = [manifest]
            commands += [
                c["command"] for c in spec.get("template", {}).get("spec", {}).get("containers", ())
            ]
        for each in checked:
            kubernetes_validate.validate(each, "1.34", strict=True)
    handlers = sorted(parse_arguments(command[1:]).subcommand for command in commands)
    assert handlers == ["run", "run", "serve"]


def test_the_dockerfile_copies_what_it_installs_and_runs_real_commands():
    text = (DEPLOY / "Dockerfile").read_text()
    copies = dict(re.findall(r"^COPY (\S+) (\S+)", text, re.MULTILINE))
    assert all((ROOT / source).is_dir() for source in copies)
    assert set(re.findall(r"/agl/[\w/-]+", text)) < set(copies.values())
    commands = [json.loads(line) for line in re.findall(r"^CMD (.*)", text, re.MULTILINE)]
    assert [parse_arguments(c[1:]).subcommand for c in commands] == ["serve", "run"]


def test_prometheus_scrapes_a_server_and_answers_every_panel(program, tmp_path, monkeypatch):
    def answered(expression):
        query = urllib.parse.urlencode({"query": expression})
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/query?{query}") as reply:
                return json.load(reply)["data"]["result"]
        except urllib.error.HTTPError as error:
            if error.code != 503:  # still starting
                raise

    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    (tmp_path / "token").write_text("s3cret")
    port, config = services.free_port(), tmp_path / "prometheus.yaml"
    command = [
        program("prometheus"),
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/db",
    ]
    command += [f"--web.listen-address=127.0.0.1:{port}"]
    with services.agl_server(tmp_path) as server:
        trainer = agl.Trainer(model="m", engine="scripted", server=server.url, adapters=[])
        trainer.evaluate(lambda task, llm: len(ask(llm, "?")), [{}] * 3)
        text = (DEPLOY / "prometheus.yaml").read_text().replace("15s", "1s")
        text = text.replace("/run/secrets/agl_token", str(tmp_path / "token"))
        config.write_text(text.replace("agl-server:4747", f"127.0.0.1:{server.port}"))
        with services.Process(command, tmp_path / "prometheus.log", port):
            panels = json.loads((DEPLOY / "grafana/agl.json").read_text())["panels"]
            for expression in [panel["targets"][0]["expr"] for panel in panels]:
                wait_until(lambda expression=expression: answered(expression), 60)
            assert answered("agl_rollouts{status='succeeded'}")[0]["value"][1] == "3"
