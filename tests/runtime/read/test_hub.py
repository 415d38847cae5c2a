"""Hub ids, through the real `huggingface_hub` client and a stand-in server on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import tapped_heads
import tiny

pytestmark = pytest.mark.slow

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        route = re.fullmatch(
            r"(/api/models)?/org/([^/]+)(?:/(?:revision|resolve)/([^/]+))?/?(.*)", unquote(urlsplit(self.path).path)
        )
        if status := self.server.failing.get("api" if route and route[1] else "files"):
            return self.reply(status)
        if not route or not (self.server.root / route[2]).is_dir():
            return self.reply(404, X_Error_Code="RepoNotFound")
        api, repo, revision, name = route.groups()
        folder = self.server.root / repo
        if revision not in (None, "main", "v1", COMMIT):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if api:
            files = [{"rfilename": path.name, "size": path.stat().st_size} for path in folder.iterdir()]
            return self.reply(200, json.dumps({"id": f"org/{repo}", "sha": COMMIT, "siblings": files}).encode())
        if repo == "gated":
            return self.reply(403, X_Error_Code="GatedRepo")
        content = (folder / name).read_bytes()
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X_Repo_Commit": COMMIT}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = content[int(span[1]) : int(span[2]) + 1]
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(content)
        self.reply(206 if span else 200, content, **headers)

    do_HEAD = do_GET


@pytest.fixture
def hub(tiny_model, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.sent, server.failing = tmp_path / "hub", {}, {}
    (tiny.sharded(tiny_model(), server.root / "model") / "pytorch_model.bin").write_text("unwanted")
    shutil.copytree(server.root / "model", server.root / "gated")
    tiny.rewritten(
        tiny_model(), server.root / "gptq", config=lambda c: c | {"quantization_config": {"quant_method": "gptq"}}
    )
    (server.root / "gguf").mkdir()
    for bits in (4, 8):
        shutil.copy(tiny_model("moe", bits, "gguf"), server.root / f"gguf/Tiny-Q{bits}_0.gguf")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def run(*arguments, **variables):
        """In a new process, because the client reads its settings on import."""
        kept = {
            key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()
        }
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        line = [sys.executable, "-c", "from mtp.cli import main; main()", *map(str, arguments), "--json"]
        return subprocess.run(line, env=kept | settings | variables, capture_output=True, text=True, cwd=tmp_path)

    server.run = run
    server.generate = lambda model, *flags, **variables: run(
        "generate", "--model", model, "--prompt", "Hi", "--max-tokens", 4, "--backend", "cpu", *flags, **variables
    )
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_fetched_and_they_then_work_offline(hub):
    online = hub.generate("org/model@v1")
    assert json.loads(online.stdout)["drafted"] > 0, online.stderr
    assert not [name for name in hub.sent if "00004-of" in name or name.endswith(".bin")]
    offline = hub.generate("org/model@v1", HF_HUB_OFFLINE="1")
    assert json.loads(offline.stdout)["token_ids"] == json.loads(online.stdout)["token_ids"]


def test_a_cached_model_loads_whatever_the_hub_answers(hub):
    hub.failing = {"api": 403}
    assert "cannot get org/model" in hub.generate("org/model").stderr
    hub.failing = {}
    wanted = json.loads(hub.generate("org/model").stdout)["token_ids"]
    for hub.failing in (*({"api": status, "files": status} for status in (401, 403, 429, 503)), {"files": 403}):
        found = hub.generate("org/model")
        assert json.loads(found.stdout)["token_ids"] == wanted, found.stderr
        assert "api" not in hub.failing or f"answered {hub.failing['api']}" in found.stderr
    assert json.loads(hub.run("inspect", "org/model").stdout)["has_head"]


def test_a_head_takes_only_its_own_shard(hub, tiny_model):
    assert hub.generate(tiny_model("moe", 4), "--head", "org/model").returncode == 0
    assert [name for name in hub.sent if name.endswith(".safetensors")] == [
        "model.safetensors-00003-of-00004.safetensors"
    ]


def test_a_head_of_another_kind_is_inspected_run_and_converted(hub, tiny_model):
    tapped_heads.build(hub.root / "eagle", "eagle3")
    described = hub.run("inspect", tiny_model(), "--head", "org/eagle")
    assert json.loads(described.stdout)["head_kind"] == "eagle3" and hub.sent["model.safetensors"] < 10_000
    assert json.loads(hub.generate(tiny_model(), "--head", "org/eagle").stdout)["drafted"]
    assert json.loads(hub.run("convert", "org/eagle", "small", "--bits", 8).stdout)["bits"] == 8


def test_one_gguf_is_chosen_by_name(hub):
    assert "Tiny-Q4_0.gguf, Tiny-Q8_0.gguf" in hub.generate("org/gguf").stderr
    assert hub.generate("org/gguf:q8_0").returncode == 0
    assert list(hub.sent) == ["Tiny-Q8_0.gguf"]


def test_inspect_reads_headers_without_downloading_weights(hub):
    remote = hub.run("inspect", "org/model")
    assert remote.stdout == hub.run("inspect", hub.root / "model").stdout != "", remote.stderr
    assert sum(size for name, size in hub.sent.items() if name.endswith(".safetensors")) < 50_000


@pytest.mark.parametrize(
    ("model", "variables", "words"),
    [
        ("org/gated", {}, "is gated"),
        ("org/absent", {}, "neither a local path nor a model"),
        ("org/model@v9", {}, "no revision 'v9'"),
        ("org/model", {"HF_HUB_OFFLINE": "1"}, "offline"),
        ("org/gptq", {}, "GPTQ"),
    ],
)
def test_each_failure_has_its_own_message(hub, model, variables, words):
    result = hub.generate(model, **variables)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert words in result.stderr.splitlines()[-1]
    assert not [name for name in hub.sent if name.endswith(".safetensors")]
