"""`mtp serve`, really started, and the official `openai` client."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import log_softmax

import mtp
import scripted
from environment import BACKENDS, program
from mtp_experiments import run_sweep

ASKED = [{"role": "user", "content": "Explain: sockets"}]
ENDLESS = {"prompt": "Once", "max_tokens": 4000, "temperature": 0, "extra_body": {"ignore_eos": True}}


class Served:
    def __init__(self, process):
        self.process, line = process, process.stderr.readline()
        found = re.search(r"at (http://127.0.0.1:\d+)/v1", line)
        assert found, line + process.stderr.read()
        self.url = found[1]
        self.client = openai.OpenAI(base_url=self.url + "/v1", api_key="secret", max_retries=0, timeout=120)

    def chat(self, messages=ASKED, **settings):
        settings = {"temperature": 0, "max_tokens": 24} | settings
        return self.client.chat.completions.create(model="any", messages=messages, **settings)

    def complete(self, **settings):
        return self.client.completions.create(model="any", **settings)

    def fetch(self, path, body=None, key="secret"):
        request = urllib.request.Request(self.url + path, body, {"Authorization": f"Bearer {key}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for s in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_for(self, name, value):
        for _ in range(3000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} never became {value}")


@contextlib.contextmanager
def serving(*flags):
    line = [program("mtp"), "serve", "--port", "0", "--api-key", "secret", *map(str, flags)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Served(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    with serving("--backend", "cpu", "--batch-size", 6, "--max-body-mb", 1, "--prefix-cache-mb", 60) as served:
        yield served


@pytest.fixture(scope="module")
def model():
    return mtp.load(backend="cpu")


def test_a_chat_whole_and_streamed_is_what_the_library_gives(server, model):
    before = server.metric("mtp_accepted_drafts_total", position="2")
    wanted, whole = mtp.generate(model, ASKED, max_tokens=24), server.chat()
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == "".join(c.choices[0].delta.content or "" for c in chunks) == wanted.text
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(wanted.prompt_ids), 24)
        drafts = usage.completion_tokens_details
        assert drafts.accepted_prediction_tokens == wanted.accepted > 0
        assert drafts.rejected_prediction_tokens == wanted.drafted - wanted.accepted
    assert server.metric("mtp_accepted_drafts_total", position="2") - before == 2 * wanted.round_accepted.count(2)
    assert [card.id for card in server.client.models.list()] == ["demo"]
    assert server.fetch("/health", key="wrong")[0] == 200 and server.fetch("/v1/models", key="wrong")[0] == 401


def test_completions_stop_and_give_the_models_logprobs(server, model):
    wanted = mtp.generate(model, "She said that", raw=True, max_tokens=12)
    assert wanted.stop_reason == "length"
    choice = server.complete(prompt="She said that", max_tokens=12, temperature=0, logprobs=2).choices[0]
    rows = log_softmax(model.logits(wanted.prompt_ids + wanted.token_ids[:-1])[-12:], -1)
    assert choice.text == wanted.text == "".join(choice.logprobs.tokens)
    np.testing.assert_allclose(choice.logprobs.token_logprobs, rows.max(-1), atol=1e-4)
    stop = wanted.text[13:19]
    chunks = list(server.complete(prompt=wanted.prompt_ids, max_tokens=12, temperature=0, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted.text.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"
    scored = server.chat(logprobs=True, top_logprobs=3).choices[0]
    assert b"".join(bytes(each.bytes) for each in scored.logprobs.content).decode() == scored.message.content
    assert all(
        len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in scored.logprobs.content
    )


def test_sixteen_concurrent_requests_equal_their_solo_runs(server, model):
    settings = [{"temperature": 0.9 * (n % 2), "seed": n, "max_tokens": 20 + n} for n in range(16)]
    prompts = [[{"role": "user", "content": f"Continue the story: {n} came home" + " late" * n}] for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda messages, each: server.chat(messages, **each), prompts, settings))
    solo = [
        mtp.generate(model, messages, **each).text.lstrip() for messages, each in zip(prompts, settings, strict=True)
    ]
    assert [reply.choices[0].message.content.lstrip() for reply in replies] == solo


def test_a_second_turn_prefills_only_what_is_new(server, model):
    history = [{"role": "user", "content": "Continue the story: " + "It rained all week, and nobody came. " * 170}]
    first = server.chat(history, max_tokens=8)
    history += [{"role": "assistant", "content": first.choices[0].message.content}, *ASKED]
    second = server.chat(history)
    assert first.usage.prompt_tokens >= 2000
    # The template drops the six tokens of the empty reasoning, and a snapshot stops three before that.
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 9
    assert second.choices[0].message.content == mtp.generate(model, history, max_tokens=24).text


def test_an_untidy_history_is_taken(server, model):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "null"}}
    history = [*ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}]
    body = {"messages": [*history, {"role": "developer", "content": "cut \ud83d"}], "max_tokens": 6, "temperature": 0}
    reply = json.loads(server.fetch("/v1/chat/completions", json.dumps(body | {"functions": []}).encode())[1])
    tidy = [*ASKED, {"role": "assistant", "content": ""}, {"role": "user", "content": "cut \ufffd"}]
    assert reply["choices"][0]["message"]["content"] == mtp.generate(model, tidy, max_tokens=6).text


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"messages": [', 400, "not valid JSON"),
        (b'{"messages": [], "temperature": NaN}', 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        (b"[" * 10**5, 400, "not valid JSON"),
        (b" " * (10**6 + 1), 413, "--max-body-mb"),
        (b"\n" * 2 * 10**7, 413, "--max-body-mb"),  # more than the sockets' buffers hold
        ({"messages": []}, 400, "messages"),
        ({"frequency_penalty": 1000}, 400, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"top_k": 10**400}, 400, "top_k"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, 400, "true or false"),
        ({"temperature": -1}, 400, "temperature"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "no place for tools"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "only text"),
        ({"messages": [{"role": "user", "content": "語 " * 3000}], "stream": True}, 400, "maximum context length"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_have_openais_shape(server, body, status, words):
    body = body if isinstance(body, bytes) else json.dumps({"messages": ASKED} | body).encode()
    found, text = server.fetch("/v1/chat/completions", body)
    error = json.loads(text)["error"]
    assert found == status and words in error["message"] and error.keys() == {"message", "type", "param", "code"}


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_requests(server):
    def ask(number):
        body = {"prompt": [5, number % 2000, number // 2000], "max_tokens": 3, "stream": bool(number % 2)}
        return server.fetch("/v1/completions", json.dumps(body | {"top_p": 1 - number / 10**4}).encode())[0]

    def resident_after(numbers):
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(ask, numbers)) == {200}
        return psutil.Process(server.process.pid).memory_info().rss

    settled = resident_after(range(200))  # enough to fill the prefix cache
    assert resident_after(range(200, 1200)) - settled < 10e6
    assert 0 < server.metric("mtp_prefix_cache_bytes") <= 60e6


def test_a_full_queue_a_lost_client_and_ctrl_c(tmp_path):
    with serving(
        "--backend", "cpu", "--batch-size", 1, "--queue", 1, "--block-size", 1, "--record", tmp_path
    ) as server:
        first = server.complete(**ENDLESS, stream=True)
        next(first)
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as silent:
            body = json.dumps({"prompt": "Once", "max_tokens": 4000, "ignore_eos": True})
            head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret"
            silent.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            server.wait_for("mtp_waiting", 1)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                server.chat()
            first.close()
            server.wait_for("mtp_waiting", 0)
        server.wait_for("mtp_running", 0)  # the second was not streamed, so nothing had been sent to it
        assert server.metric("mtp_sequences_total", outcome="cancelled") == 2

        last = server.complete(**ENDLESS, stream=True)
        next(last)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(last)
        assert (server.process.wait(60), server.process.stderr.read()) == (0, "")
    assert json.loads((tmp_path / "rounds.jsonl").read_text().splitlines()[-1])["outcome"] == "cancelled"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tool_call_round_trip_is_recorded_and_replayed(tiny_model, tmp_path, backend):
    folder = scripted.build(tiny_model(), tmp_path / "model")
    if backend == "mlx":  # its CPU build is slow, and Qwen's template is long
        (folder / "chat_template.jinja").write_text(scripted.SHORT_TEMPLATE)
    parameters = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": "Rain?"}]
    flags = ("--dtype", "float32", "--expert-cache", 6, "--record", tmp_path / "log")
    with serving("--model", folder, "--backend", backend, *flags) as server:
        whole = server.chat(messages, tools=tools)
        with server.client.chat.completions.stream(
            model="any", messages=messages, tools=tools, temperature=0
        ) as stream:
            streamed = stream.until_done().current_completion_snapshot
        for choice in (whole.choices[0], streamed.choices[0]):
            (call,) = choice.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo", "days": 2})
            assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I need the weather.")
        assert whole.usage.completion_tokens_details.accepted_prediction_tokens >= 4
        result = {"role": "tool", "tool_call_id": whole.choices[0].message.tool_calls[0].id, "content": "rain"}
        answer = server.chat([*messages, whole.choices[0].message, result], tools=tools, reasoning_effort="none")
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("It will rain in Oslo.", "stop")
        assert answer.usage.prompt_tokens_details.cached_tokens > 0
        (folder / "model.safetensors").touch()
        assert server.fetch("/health")[0] == 503  # the streamed file has changed
        with pytest.raises(openai.APIError, match="changed"):
            list(server.complete(prompt="Once", stream=True))
        assert server.metric("mtp_errors_total", status="500") == 1

    records = [json.loads(line) for line in (tmp_path / "log/rounds.jsonl").read_text().splitlines()]
    trials = run_sweep(model=folder, prompts=tmp_path / "log/prompts.jsonl", backend="cpu", out=tmp_path / "run")
    replayed = trials[trials.block_size == 3].sort_values("prompt_index")
    assert list(replayed.prompt_ids.map(len)) == [record["usage"]["prompt"] for record in records]
    assert list(map(list, replayed.token_ids)) == [record["token_ids"] for record in records]
    assert list(replayed.rounds) == [len(record["rounds"]) for record in records]


def test_a_port_in_use_is_refused_before_loading(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in command("mtp", "serve", "--port", taken.getsockname()[1], "--model", "missing").error
