"""Images through `generate`, `chat`, `convert` and the server."""

import io
import json
import re
import shutil
import socket

import numpy as np
import pytest

import mtp
import seeing
import tiny
from mtp.prompt_files import read_prompts
from mtp.serving.errors import ApiError
from mtp.serving.requests import RequestReader
from mtp.serving.schemas import ChatBody, parse_body
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.vision.images import as_image
from seeing import END, PAD, START, asking, encoded, picture, url_part
from served import serving

WIDE, TALL = picture(170, 90), picture(70, 130, 1)
IDS = [5, START, PAD, END, 6, 7]
SHORT = ("--backend", "cpu", "--max-tokens", 6)
pytestmark = pytest.mark.filterwarnings("ignore:.*accept")


@pytest.fixture(autouse=True)
def files(tmp_path):
    WIDE.save(tmp_path / "wide.png")
    TALL.save(tmp_path / "tall one.png")
    (tmp_path / "cut.png").write_bytes(encoded(WIDE)[:-500])


@pytest.fixture(scope="module")
def model(seeing_model):
    return mtp.load(seeing_model(), backend="cpu")


def logits(source, **options):
    return mtp.load(source, backend="cpu", dtype="float32", **options).logits(IDS, images=[WIDE])


def test_generate_takes_images_in_order(command, seeing_model, model):
    flags = ("--model", seeing_model(), "--prompt", "What?", "--image", "wide.png", "--image", "tall one.png")
    found, wanted = command("mtp", "generate", *flags, *SHORT, "--json").json, asking(WIDE, TALL, "What?")
    assert found["token_ids"] == mtp.generate(model, wanted, max_tokens=6).token_ids and found["image_tokens"] == 23


@pytest.mark.parametrize("program", [("generate", "--prompt", "What?"), ("chat",), ("serve", "--port", 0)])
def test_a_bad_image_or_a_text_model_gets_one_line(command, seeing_model, tiny_model, program):
    for model, image, words in [
        (seeing_model(), "cut.png", "cut.png is damaged"),
        (seeing_model(), "gone.png", "No such file"),
        ("demo", "wide.png", "has no vision tower"),
        (tiny_model("llama"), "wide.png", "only text"),
        (tiny_model("dense", layout="gguf"), "wide.png", "--mmproj"),
    ]:
        assert words in command("mtp", *program, "--model", model, "--image", image).error


def test_a_chat_keeps_its_images_and_reuses_their_state(command, seeing_model, monkeypatch):
    typed = b"What is in this one?\n/image 'tall one.png'\nAnd this?\n/reset\nHello\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    outcome = command("mtp", "chat", "--model", seeing_model(), "--image", "wide.png", *SHORT)
    counts = [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) prompt tokens reused", outcome.err)]
    (_, first), (reused, second), (_, third) = counts
    assert first > 15 + third and reused > 20 and second > first + 8


def test_the_tower_is_not_looked_at_until_an_image_needs_it(seeing_model, tmp_path):
    def broken(tensors):
        return {name: weight for name, weight in tensors.items() if "merger.norm" not in name}

    model = mtp.load(tiny.rewritten(seeing_model(), tmp_path / "broken", broken), backend="cpu")
    assert mtp.generate(model, "Hello", max_tokens=2).token_ids
    with pytest.raises(mtp.MtpError, match=r"merger\.norm\.weight is missing"):
        mtp.generate(model, "Hello", images=[WIDE])


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"vision_config": seeing.TOWER | {"depth": 1}}, "blocks.1.* is not supported"),
        ("config.json", {"vision_config": seeing.TOWER | {"intermediate_size": 99}}, "has shape"),
        ("config.json", {"vision_config": seeing.TOWER | {"deepstack_visual_indexes": [1]}}, "deepstack"),
        ("config.json", {"vision_config": seeing.TOWER | {"out_hidden_size": 32}}, "another model"),
        ("config.json", {"image_token_id": 2048}, "image_token_id"),
        ("preprocessor_config.json", {"patch_size": 14}, "patch_size"),
        ("preprocessor_config.json", {"do_normalize": False}, "do_normalize"),
        ("preprocessor_config.json", {"image_std": [0, 1, 1]}, "positive"),
    ],
)
def test_a_tower_that_its_settings_do_not_describe_is_refused(seeing_model, tmp_path, file, change, words):
    path = shutil.copytree(seeing_model(), tmp_path / "changed") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(mtp.MtpError, match=words):
        open_checkpoint(path.parent).vision  # noqa: B018


def test_the_tower_survives_every_conversion(command, seeing_model, tmp_path):
    wanted, source = logits(seeing_model()), seeing_model()
    for target, layout in [("a.gguf", "gguf"), ("b", "mlx"), ("c", "mlx"), ("d.gguf", "gguf")]:
        assert command("mtp", "convert", source, target, "--format", layout, "--dtype", "f32", "--json").json[
            "has_tower"
        ]
        assert np.abs(logits(source := tmp_path / target) - wanted).max() < 1e-4
    assert command("mtp", "convert", seeing_model(), "sibling", "--dtype", "float16").status == 0
    assert np.abs(logits(tmp_path / "sibling") - wanted).max() < 1e-3

    (tmp_path / "mmproj-a.gguf").rename(tmp_path / "mmproj-e.gguf")
    assert np.abs(logits(tmp_path / "a.gguf", mmproj=tmp_path / "mmproj-e.gguf") - wanted).max() < 1e-4
    assert "already exists" in command("mtp", "convert", seeing_model(), "e.gguf").error
    assert not (tmp_path / "e.gguf").exists()
    for flags, words in [
        (("a.gguf", "--image", "wide.png"), "--mmproj, such as mmproj-"),
        (("a.gguf", "--mmproj", "d.gguf"), "is no mmproj file"),
        (("a.gguf", "--mmproj", "gone.gguf"), "is no file"),
        (("b", "--mmproj", "mmproj-e.gguf"), "is for GGUF models"),
    ]:
        assert words in command("mtp", "generate", "--prompt", "Hi", "--model", *flags).error


def choice(reader, messages):
    return reader.choices(parse_body(ChatBody, json.dumps({"messages": messages}).encode(), 10**7))[0]


def test_a_request_names_nothing_that_the_server_opens(model, tmp_path):
    reader, path = RequestReader(model, {"max_tokens": 6}, None), str(tmp_path / "wide.png")
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for named in (f"http://127.0.0.1:{mock.getsockname()[1]}/wide.png", path, f"file://{path}"):
            parts = [{"type": "image_url", "image_url": given} for given in (named, {"url": named}, {"path": named})]
            parts += [{"type": "image", key: named} for key in ("image", "url", "path", "source")] + [{"image": named}]
            for part in parts:
                with pytest.raises(ApiError, match="must be a data URL") as refused:
                    choice(reader, asking(part, "What?"))
                assert refused.value.status == 400
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_a_request_with_a_bad_image_gets_400(model):
    reader = RequestReader(model, {}, 60)
    for own_reader, messages, words in [
        (reader, asking(url_part(encoded(WIDE)[:-500])), "image 1 is damaged"),
        (reader, asking(WIDE, url_part(encoded(WIDE.convert("1").resize((9000, 9000))))), "image 2 has 9000 x 9000"),
        (reader, asking(WIDE, WIDE, WIDE, WIDE), "maximum context length"),
        (reader, [asking(WIDE)[0] | {"role": "system"}], "system message"),
        (reader, asking({"type": "image"}), "data URL"),
        (RequestReader(mtp.load(backend="cpu"), {}, None), asking(WIDE), "no vision tower"),
    ]:
        with pytest.raises(ApiError, match=words) as refused:
            choice(own_reader, messages)
        assert refused.value.status == 400


def test_the_servers_own_images_go_before_the_first_question(model):
    given = choice(RequestReader(model, {"max_tokens": 6}, None, [as_image(encoded(WIDE))]), asking(TALL, "What?")).ids
    wanted = choice(RequestReader(model, {"max_tokens": 6}, None), asking(WIDE, TALL, "What?")).ids
    assert (given, given.images) == (wanted, wanted.images)


def test_the_server_answers_as_the_library_does_and_records_a_prompt_set(seeing_model, model, tmp_path):
    first = asking(WIDE, "What is in this picture, in a word or two?")
    other = asking(picture(170, 90, 2), first[0]["content"][1])
    with serving("--model", seeing_model(), "--backend", "cpu", "--record", tmp_path / "kept") as server:
        replies = [server.chat(messages, max_tokens=6) for messages in (first, other, first)]
        assert server.fetch("/v1/chat/completions", json.dumps({"messages": asking(url_part(b"x"))}).encode())[0] == 400
    for reply, messages in zip(replies, (first, other, first), strict=True):
        assert reply.choices[0].message.content == mtp.generate(model, messages, max_tokens=6).text
    assert replies[0].choices[0].message.content != replies[1].choices[0].message.content
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached[:2] == [0, 0] and cached[2] > 20
    assert [prompt.content for prompt in read_prompts(tmp_path / "kept/prompts.jsonl")] == [first, other, first]
