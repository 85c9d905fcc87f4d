"""Images, from a dataset and the three APIs to the store and back."""

import base64
import contextlib
import hashlib
import io
import json
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import pyarrow.parquet
import pytest
import services
from harness import ask, evaluate, picture, post, say, showing, vllm_reply, write_jsonl
from PIL import Image

import agl
from agl._cli import main
from agl._contracts.images import image_urls, load_images, store_images
from agl._storage.sqlite.store import SQLiteStore
from agl._training.datasets import load_tasks

SHOT, OTHER = picture(1, (64, 64)), picture(2, kind="jpeg")


def bytes_of(url):
    return base64.b64decode(url.partition(",")[2])


def as_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def saved(image, kind, **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def run(agent, server, tmp_path, tasks=({},), **settings):
    server.script = lambda body: vllm_reply(body | {"messages": say("Hi")}, "Seen.")
    stored = evaluate(agent, server, tmp_path, tasks, attempts=1, adapters=[], **settings)
    assert stored.result.failed == 0, stored.rollouts[0].error
    return stored


def copies(path, url):
    """In a SQLite store: (its images, the tasks and spans that hold this one's base64)."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        texts = db.execute("SELECT body FROM spans UNION ALL SELECT task FROM rollouts")
        inline = sum(url[-60:] in text for (text,) in texts)
        return [data for (data,) in db.execute("SELECT data FROM images")], inline


def test_fifty_turns_store_one_screenshot_once(server, tmp_path, capsys):
    def agent(task, llm):
        assert task == {"screen": SHOT} and type(task["screen"]) is str
        messages = []
        for _ in range(50):
            agl.emit_object({"result": f"It shows {task['screen']}."})
            messages += say(showing(task["screen"]))
            messages.append(post(llm, {"messages": messages})[1]["choices"][0]["message"])
        return 1

    stored = run(agent, server, tmp_path, [{"screen": SHOT}] * 2)
    assert copies(tmp_path / "run/store.db", SHOT) == ([bytes_of(SHOT)], 0)
    assert [each.images for each in stored.triplets] == [[SHOT] * n for n in range(1, 51)] * 2
    assert len({id(url) for each in stored.triplets for url in each.images}) == 1
    assert stored.trajectories[0].rollout.task == {"screen": SHOT}
    assert max(len(image_urls(body["messages"])) for body in server.bodies) == 50

    assert main(["triplets", str(tmp_path / "run"), "--images", str(tmp_path / "out")]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    name = f"{hashlib.sha256(bytes_of(SHOT)).hexdigest()}.png"
    assert first["images"] == [first["task"]["screen"]] == [f"agl-image:{name}"]
    assert (tmp_path / "out" / name).read_bytes() == bytes_of(SHOT)


def test_a_span_keeps_a_screenshot_that_is_longer_than_its_limit_on_text(server, tmp_path):
    large = picture(size=(600, 500))

    def agent(task, llm):
        agl.emit_object({"result": large})
        return 1

    assert large in str(run(agent, server, tmp_path).trajectories[0].spans)
    assert len(large) > 2**20 and copies(tmp_path / "run/store.db", large) == ([bytes_of(large)], 0)


def test_each_api_takes_images_from_users_and_tools_in_any_spelling(server, tmp_path):
    bare = SHOT.partition(",")[2]
    wrapped = "data:image/jpg;base64," + base64.encodebytes(bytes_of(SHOT)).decode()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": bare}}
    item = {"type": "input_image", "image_url": SHOT, "detail": "auto"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    bodies = {
        "/chat/completions": {
            "messages": [
                *say([{"type": "image_url", "image_url": bare}]),
                {"role": "tool", "tool_call_id": "1", "content": showing(wrapped)},
            ]
        },
        "/messages": {"messages": say([result, block])},
        "/responses": {
            "input": [
                *say([item]),
                {"type": "function_call_output", "call_id": "1", "output": [item]},
            ]
        },
    }

    def agent(task, llm):
        *_, (_, reply) = (post(llm, body, path=path) for path, body in bodies.items())
        again = {"input": "And?", "previous_response_id": reply["id"]}
        return post(llm, again, path="/responses")[0] == 200

    stored = run(agent, server, tmp_path)
    assert [image_urls(body["messages"]) for body in server.bodies] == [[SHOT, SHOT]] * 4
    assert [each.images for each in stored.triplets] == [[SHOT, SHOT]] * 4
    assert copies(tmp_path / "run/store.db", SHOT) == ([bytes_of(SHOT)], 0)


def test_a_broken_image_or_one_past_a_limit_is_refused_by_name(server, tmp_path):
    frames = [Image.new("RGB", (4, 4), color) for color in ("red", "blue")]
    moving = saved(frames[0], "GIF", save_all=True, append_images=frames[1:])
    large = saved(Image.new("1", (101, 100)), "PNG")
    cases = [
        (showing(as_url(bytes_of(SHOT)[:4000])), "invalid_image", "image 1 of the call is broken"),
        (showing(SHOT) + showing(as_url(b"<svg/>")), "invalid_image", "2 of the call is not a PNG"),
        (showing("charts/1.png"), "invalid_image", "not valid base64"),
        ([{"type": "image_url"}], "invalid_image", "not a PNG"),
        (showing(as_url(moving)), "invalid_image", "is animated"),
        (showing(f"agl-image:{'0' * 64}.png"), "invalid_image", "send the image itself"),
        # Neither of these two could be decoded, so their limits come first.
        (showing(as_url(large[:50])), "image_too_large", "101 x 100 pixels"),
        (showing(as_url(bytes(20_001))), "image_too_large", "20,000 bytes (max_image_bytes)"),
        (showing(SHOT) * 3, "too_many_images", "3 images, and the limit is 2 (max_images)"),
    ]

    def agent(task, llm):
        for content, code, words in cases:
            status, reply = post(llm, {"messages": say(content)})
            assert (status, reply["error"]["code"]) == (400, code), reply
            assert words in reply["error"]["message"], reply
        return len(ask(llm, showing(SHOT) * 2))

    run(agent, server, tmp_path, max_images=2, max_image_bytes=20_000, max_image_pixels=10_000)
    assert len(server.bodies) == 1


def test_a_url_is_fetched_only_from_an_allowed_host(server, tmp_path):
    asked = []

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(bytes_of(SHOT) * (3 if self.path == "/large" else 1))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as files:
        threading.Thread(target=files.serve_forever, args=(0.02,), daemon=True).start()
        host, unlisted = f"127.0.0.1:{files.server_port}", f"http://localhost:{files.server_port}/a"

        def agent(task, llm):
            ask(llm, showing(f"http://{host}/shot") + showing(unlisted))
            for path, words in (("moved", "said 302"), ("large", "max_image_bytes")):
                status, reply = post(llm, {"messages": say(showing(f"http://{host}/{path}"))})
                assert status == 400 and words in reply["error"]["message"], reply
            return 1

        stored = run(agent, server, tmp_path, image_hosts=[host], max_image_bytes=20_000)
        files.shutdown()
    assert asked == ["/shot", "/moved", "/large"]
    assert image_urls(server.bodies[0]["messages"]) == stored.triplets[0].images == [SHOT, unlisted]


def test_images_travel_through_a_server(server, tmp_path):
    with services.agl_server(tmp_path) as middle:
        agent = lambda task, llm: len(ask(llm, showing(task["screen"])))  # noqa: E731
        stored = run(agent, server, tmp_path, [{"screen": SHOT}] * 2, store=middle.url)
    assert [each.images for each in stored.triplets] == [[SHOT]] * 2
    assert copies(tmp_path / "server.db", SHOT) == ([bytes_of(SHOT)], 0)


async def test_text_that_resembles_an_image_comes_back_as_it_was(tmp_path):
    odd = [SHOT[:-3], f"{SHOT}{OTHER}", f"<img src='{OTHER}'>", "data:image/png;base64,AB=="]
    value = {"odd": odd, "unknown": f"agl-image:{'0' * 64}.png", SHOT: [None, 1]}
    await (store := SQLiteStore(f"sqlite:///{tmp_path}/s.db")).open()
    stored = await store_images(store, value)
    restored = await load_images(store, stored)
    await store.close()
    assert restored == value != stored


def test_a_dataset_holds_images_as_paths_or_as_hugging_face_stores_them(tmp_path):
    import datasets

    (tmp_path / "my pictures").mkdir()
    (path := tmp_path / "my pictures/é.png").write_bytes(bytes_of(SHOT))
    spellings = ["my pictures/é.png", "my pictures\\é.png", str(path), SHOT]
    rows = [{"shot": each} for each in (*spellings, spellings, None)]
    tasks = load_tasks(write_jsonl(tmp_path / "a.jsonl", rows), image_columns=["shot"])
    assert [task["shot"] for task in tasks] == [SHOT] * 4 + [[SHOT] * 4, None]
    assert load_tasks(tmp_path / "a.jsonl") == rows

    scan = Image.open(path)
    cells = [{"bytes": data, "path": None} for data in (bytes_of(OTHER), saved(scan, "TIFF"))]
    table = datasets.Dataset.from_dict({"shot": cells}).cast_column("shot", datasets.Image())
    pyarrow.parquet.write_table(table.data.table, tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", table):  # whose rows hold Pillow's images
        first, second = (Image.open(io.BytesIO(bytes_of(t["shot"]))) for t in load_tasks(source))
        assert (first.size, second.format, second.tobytes()) == ((24, 16), "PNG", scan.tobytes())
    assert load_tasks(tmp_path / "a.parquet")[0] == {"shot": OTHER}

    for row, column, words in (
        ({"shot": "gone.png"}, "shot", "line 1: the image in 'shot', .*gone.png: No such file"),
        ({"shot": "a.parquet"}, "shot", "a.parquet: not a PNG"),
        ({"shot": "x"}, "shots", "did you mean 'shot'"),
    ):
        with pytest.raises(agl.UsageError, match=words):
            load_tasks(write_jsonl(tmp_path / "b.jsonl", [row]), image_columns=[column])


RAMP = numpy.tile(numpy.linspace(0.1, 0.9, 64), (2, 1))
DEEP = {
    "16 bits": Image.fromarray((RAMP * 65535).astype("<u2")),
    "big-endian": Image.frombytes("I;16B", (64, 2), (RAMP * 65535).astype(">u2").tobytes()),
    "32 bits": Image.fromarray((RAMP * 65535).astype("int32")),
    "float": Image.fromarray(RAMP.astype("float32")),
    "stretched 12 bits": Image.fromarray((RAMP * 4095).astype("<u2")),
    "stretched signed": Image.fromarray((RAMP * 3000 - 1000).astype("int32")),
    "stretched float": Image.fromarray((RAMP * 1e-6).astype("float32")),
}


def test_a_deep_image_reaches_the_model_with_its_shades(server, tmp_path):
    files = [saved(image, "TIFF") for image in DEEP.values()]
    pyarrow.parquet.write_table(pyarrow.table({"scan": files}), tmp_path / "t.parquet")
    tasks = load_tasks(tmp_path / "t.parquet") + load_tasks({"scan": s} for s in DEEP.values())
    agent = lambda task, llm: len(ask(llm, showing(task["scan"])))  # noqa: E731
    stored = run(agent, server, tmp_path, tasks)
    for name, call in zip([*DEEP] * 2, stored.triplets, strict=True):
        seen = numpy.array(Image.open(io.BytesIO(bytes_of(call.images[0]))).convert("RGB"))
        wanted = (RAMP - 0.1) / 0.8 if "stretched" in name else RAMP
        assert abs(seen[..., 0] - 255 * wanted).max() < 1, name


def test_a_deep_image_that_would_be_misread_is_refused():
    holed = Image.fromarray(numpy.array([[0, numpy.nan]], "float32"))
    inverted = saved(DEEP["16 bits"], "TIFF", tiffinfo={262: 0})
    for scan, cause in ((holed, "NaN"), (saved(holed, "TIFF"), "NaN"), (inverted, "0 for white")):
        with pytest.raises(agl.UsageError, match=f"row 1: 'scan' .*{cause}"):
            load_tasks([{"scan": scan}])
