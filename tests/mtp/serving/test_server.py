"""`mtp serve`, really started, and the official `openai` client."""

import io
import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import psutil
import pydantic
import pytest
import torch
import transformers
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from scipy.special import log_softmax

import mtp
import scripted
from environment import MOSTLY_CPU
from mtp.serving.foreign import HARMLESS, NEUTRAL
from mtp.serving.schemas import ChatBody, CompletionBody
from mtp_experiments import run_sweep
from served import ASKED, serving

ENDLESS = {"prompt": "Once", "max_tokens": 4000, "temperature": 0, "extra_body": {"ignore_eos": True}}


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


def post(server, route="completions", **body):
    status, text = server.fetch(f"/v1/{route}", json.dumps(body).encode())
    assert status == 200, text
    return json.loads(text)


def test_every_field_of_the_openai_package_is_known():
    ours = ChatBody.model_fields.keys() | CompletionBody.model_fields.keys() | HARMLESS | NEUTRAL.keys()
    theirs = ChatParams.__annotations__.keys() | CompletionParams.__annotations__.keys()
    assert theirs - ours <= {"audio", "moderation", "web_search_options"}


def test_neutral_fields_and_whole_floats_change_nothing(server):
    neutral = {name: values[0] for name, values in NEUTRAL.items()} | {"min_tokens": 0, "logit_bias": []}
    for route, asked in (("completions", {"prompt": [5.0, 6]}), ("chat/completions", {"messages": ASKED})):
        plain = post(server, route, **asked, max_tokens=4, seed=1, top_k=9, n=2)
        dressed = post(server, route, **asked, **neutral, max_tokens=4.0, seed=1.0, top_k=9.0, n=2.0)
        assert plain["choices"] == dressed["choices"]


def test_logit_bias_and_min_tokens_are_transformers_processors(server, model):
    ids, stops, bias = [5, 6, 7], sorted(model.checkpoint.stop_ids), {2045: 100.0, 300: 4.0, 13: -100.0}
    processors = [
        transformers.SequenceBiasLogitsProcessor([[[token], value] for token, value in bias.items()]),
        transformers.MinNewTokensLengthLogitsProcessor(3, 9, stops),
    ]
    while ids[-1] not in stops:
        logits = torch.tensor(model.logits(ids)[-1:])
        ids.append(int(transformers.LogitsProcessorList(processors)(torch.tensor([ids]), logits).argmax()))
    reply = post(server, prompt=ids[:3], logit_bias=bias, min_tokens=9, temperature=0)
    assert reply["usage"]["completion_tokens"] == len(ids) - 3 == 10
    assert reply["choices"][0]["text"] == model.checkpoint.tokenizer.decode(ids[3:-1])


def test_echo_scores_the_prompt_as_an_evaluation_harness_reads_it(server, model):
    text = "Café 語 was shut. " * 50
    ids = model.checkpoint.tokenizer.encode(text)
    rows = log_softmax(model.logits(ids)[:-1], -1)
    asked = {"echo": True, "logprobs": 1, "temperature": 0}
    # The first leaves a snapshot, which has no scores. The last ends at once, and its stop token must be listed.
    for more, new in (({"max_tokens": 1}, 1), ({"max_tokens": 0}, 0), ({"logit_bias": {2045: 100}}, 1)):
        reply = post(server, prompt=[ids, [5]], **asked, **more)
        scored, echoed = reply["choices"][0]["logprobs"], reply["choices"][0]["text"]
        assert len(ids) > 512 and len(scored["tokens"]) == len(ids) + new == reply["usage"]["total_tokens"] - 1 - new
        assert echoed.startswith(text) and scored["token_logprobs"][0] is scored["top_logprobs"][0] is None
        found = scored["token_logprobs"][1 : len(ids)]
        np.testing.assert_allclose(found, rows[range(len(rows)), ids[1:]], atol=1e-4)
        best = [max(top.values()) for top in scored["top_logprobs"][1 : len(ids)]]
        np.testing.assert_allclose(best, rows.max(-1), atol=1e-4)
        assert text[scored["text_offset"][len(ids) - 1] :] == scored["tokens"][len(ids) - 1]
    chunks = [chunk.choices[0] for chunk in server.complete(prompt=text, max_tokens=0, stream=True, **asked)]
    assert "".join(chunk.text for chunk in chunks) == text and chunks[-1].finish_reason == "length"
    assert [score for chunk in chunks for score in chunk.logprobs.token_logprobs][1:] == found


def test_best_of_keeps_the_likeliest(server):
    asked = {"prompt": ["Once", "Then"], "max_tokens": 5, "seed": 3, "ignore_eos": True}
    every = post(server, **asked, n=3, logprobs=0)["choices"]
    best = [max(own, key=lambda c: sum(c["logprobs"]["token_logprobs"]))["text"] for own in (every[:3], every[3:])]
    kept = post(server, **asked, best_of=3)["choices"]
    assert [(c["index"], c["text"], c["logprobs"]) for c in kept] == [(0, best[0], None), (1, best[1], None)]


def test_the_clients_parse_gets_its_model(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["glad", "sad"]
        sure: bool

    for more in ({}, {"reasoning_effort": "high", "logit_bias": {2047: 100}}):
        reply = server.client.chat.completions.parse(
            model="any", messages=ASKED, response_format=Verdict, max_tokens=200, seed=1, n=2, **more
        )
        assert all(isinstance(choice.message.parsed, Verdict) for choice in reply.choices)


@pytest.mark.slow
def test_a_checkpoints_sampling_a_seed_flag_and_a_recording_of_ids(tmp_path, model):
    folder = shutil.copytree(model.checkpoint.path, tmp_path / "model")
    asked = {"do_sample": True, "temperature": 1.7, "top_k": 20, "top_p": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(asked))
    with serving("--model", folder, "--backend", "cpu", "--top-p", 1, "--seed", 7, "--record", tmp_path) as server:
        assert server.process.stderr.readline().endswith("checkpoint: --temperature 1.7 --top-k 20\n")
        for fields in ({}, {"top_k": 0}):
            choices = post(server, prompt=[5, 6], n=2, max_tokens=8, **fields)["choices"]
            options = {"temperature": 1.7, "top_k": 20, "max_tokens": 8} | fields
            wanted = [mtp.generate(model, [5, 6], seed=seed, **options).text for seed in (7, 8)]
            assert [choice["text"] for choice in choices] == wanted and wanted[0] != wanted[1]
    brief = {"block_size": 1, "max_tokens": 2, "backend": "cpu", "dtype": "float32", "threads": 1}
    trials = run_sweep(prompts=tmp_path / "prompts.jsonl", out=tmp_path / "run", **brief)
    assert set(map(tuple, trials.prompt_ids)) == {(5, 6)}


def test_chat_starts_from_the_checkpoints_sampling(command, monkeypatch, tmp_path, model):
    folder = shutil.copytree(model.checkpoint.path, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 3.0}))
    for flags, temperature in (((), 3), (("--temperature", 0), 0)):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Explain: sockets\n")))
        said = command("mtp", "chat", "--model", folder, "--backend", "cpu", "--seed", 1, "--max-tokens", 8, *flags)
        wanted = mtp.generate(model, ASKED, temperature=temperature, seed=1, max_tokens=8).text
        assert said.out.strip() == wanted.strip() and ("--temperature 3" in said.err) == (not flags)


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
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"response_format": {"type": "json_schema"}}, 400, "lacks its json_schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, 400, "ignore_eos"),
        ({"response_format": {"type": "json_object", "schema": {"uniqueItems": True}}}, 400, "uniqueItems"),
        ({"response_format": {"type": "json_object", "schema": {"enum": ["a" * 10**4] * 30}}}, 400, "characters"),
        ({"response_format": {"type": "json_object", "schema": {"anyOf": [{}] * 2000}}}, 400, "1,000 objects"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, 400, "not in tools"),
        ({"logit_bias": {"2048": 1}}, 400, "from 0 to 2047"),
        ({"logit_bias": {"five": 1}}, 400, "logit_bias"),
        ({"logit_bias": dict.fromkeys(range(40_000), 1)}, 400, "30,000 tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, 400, "min_tokens"),
        ({"max_tokens": 4.5}, 400, "max_tokens"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 10**9}, 400, "n: "),
        ({"use_beam_search": True}, 400, "use_beam_search"),
        ({"echo": True}, 400, "echo"),
        ({"messages": [{}] * 30_000}, 400, "20,000 items"),
        ({"metadata": [[]] * 110_000}, 400, "marks"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"top_k": 10**400}, 400, "top_k"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, 400, "true or false"),
        ({"temperature": -1}, 400, "temperature"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "no place for tools"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "no vision tower"),
        ({"messages": [{"role": "user", "content": "語 " * 3000}], "stream": True}, 400, "maximum context length"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_have_openais_shape(server, body, status, words):
    body = body if isinstance(body, bytes) else json.dumps({"messages": ASKED} | body).encode()
    found, text = server.fetch("/v1/chat/completions", body)
    error = json.loads(text)["error"]
    assert found == status and words in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_a_huge_prompt_is_refused_for_little_work(server):
    process, text = psutil.Process(server.process.pid), "hello wor " * 95_000
    began, before = sum(process.cpu_times()[:2]), process.memory_info().rss
    for route, body in (("chat/", {"messages": [{"role": "user", "content": text}]}), ("", {"prompt": ["a", text]})):
        status, said = server.fetch(f"/v1/{route}completions", json.dumps(body).encode())
        assert (status, json.loads(said)["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(process.cpu_times()[:2]) - began < 1 and process.memory_info().rss - before < 50e6


@pytest.mark.thorough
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


@pytest.mark.parametrize("backend", MOSTLY_CPU)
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
        if backend == "cpu":
            older = server.chat(messages, functions=[tools[0]["function"]], function_call={"name": "weather"})
            called = older.choices[0].message.function_call
            assert (called.arguments, older.choices[0].finish_reason) == (call.function.arguments, "function_call")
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
