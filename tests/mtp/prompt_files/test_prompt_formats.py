"""Prompt files in each format, encoding and compression."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import warnings
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtp import MtpError, MtpWarning
from mtp.prompt_files import MAX_BYTES, TooManyPrompts, as_json_lines, read_json_lines, read_prompts

pytestmark = pytest.mark.filterwarnings("error::mtp.MtpWarning")
TEXTS = ["One, é", "Two"]
LINES = '{"prompt": "One, é"}\n{"prompt": "Two"}\n'.encode()


@pytest.fixture
def read(tmp_path):
    def contents(name, content, *arguments):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [prompt.content for prompt in read_prompts(tmp_path / name, *arguments)]

    return contents


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, LINES)
    return file.getvalue()


ORDINARY = [
    ("p.txt", "\ufeffOne, é\r\n\r\nTwo\r\n"),
    ("p.JSONL", '\ufeff{"Prompt": "One, é"}\r\n\r\n\ufeff{"turns": ["Two", "Later"]}'),
    ("p.json", '[\n {"prompt": "One, é"},\n "Two"\n]'),
    ("p.json", '{\n "prompt": "One, é"\n}\n{\n "prompt": "Two"\n}'),
    ("p.json", '{"version": 1, "data": [{"question": "One, é"}, {"question": "Two"}]}'),
    ("p.json", '{"prompts": ["One, é", "Two"]}'),
    ("p.jsonl", '["One, é", "Later"]\n["Two"]'),
    ("p.jsonl", '```json\n# mine\n{"prompt": "One, é"},\n{"prompt": "Two"}\n```\n'),
    ("p.csv", 'Title\n\nid,PROMPT \n1,"One, é"\n,\n2,Two\n'),
    ("p.csv", 'Prompt,,\nid,prompt,category\n1,"One, é",question\n2,Two,b\n'),
    ("p.csv", "sep=;\nprompt;note\nOne, é;x\nTwo;\n"),
    ("p.csv", "prompt\nOne, é\nTwo\n"),
    ("p.csv", 'prompt,notes\n"One, é","' + "word " * 30_000 + '"\nTwo'),
    ("p.csv", 'turns\n"[""One, é"", ""Later""]"\n[\'Two\']'),
    ("p.tsv", "prompt\nOne, é\nTwo\n"),
    ("p.txt", 'prompt\tcategory\r\n"One, é"\ta\r\nTwo\tb\r\n'.encode("utf-16")),
    ("p.txt", '\ufeffprompt\r\n"One, é"\r\nTwo\r\n'.encode("utf-16-be")),
    ("p.txt", "One, é\nTwo".encode("utf-16-le")),
    ("p.csv.txt", 'an id,prompt\n1,"One, é"\n2,Two'),
    ("p.jsonl.txt", LINES),
    ("p", LINES),
    ("p.jsonl.gz", gzip.compress(LINES)),
    ("p.jsonl.BZ2", bz2.compress(LINES)),
    ("p.jsonl.xz", lzma.compress(LINES)),
    ("p.jsonl.zst", pa.compress(LINES, "zstd", asbytes=True)),
    ("p.zip", zipped("set/p.jsonl", "__MACOSX/set/._p.jsonl")),
    ("p.parquet", parquet(pa.table({"prompt": TEXTS}))),
    ("p.parquet", parquet(pa.table({"turns": [["One, é", "Later"], None], "prompt": [None, "Two"]}))),
]


@pytest.mark.parametrize(("name", "content"), ORDINARY, ids=[name for name, _ in ORDINARY])
def test_ordinary_files(read, name, content):
    assert read(name, content) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("p.tsv", 'prompt\tcategory\n"Hello" means what?\tq\n', ['"Hello" means what?']),
        ("p.csv", 'prompt\n"    x = 1\n    y = 2\n"\n', ["    x = 1\n    y = 2\n"]),
        ("p.csv", "id,prompt\n1,NA\n2,007\n3,null\n4,[INST] a [/INST]", ["NA", "007", "null", "[INST] a [/INST]"]),
        ("p.txt", '{"a": 1} is what?\nRead, question, answer', ['{"a": 1} is what?', "Read, question, answer"]),
        ("p.txt", "Read, question, answer\nprompt", ["Read, question, answer", "prompt"]),
    ],
)
def test_text_stays_as_it_was_written(read, name, content, texts):
    assert read(name, content) == texts


def test_a_guess_draws_a_warning(read):
    with pytest.warns(MtpWarning, match="read as Windows-1252, as in 'Café€'"):
        assert read("p.csv", "prompt\r\nCafé€\r\n".encode("cp1252")) == ["Café€"]
    with pytest.warns(MtpWarning, match="looks like a table"):
        assert read("p.txt", "text\tlabel\nHi\t1") == ["text\tlabel", "Hi\t1"]
    assert read("p.txt", "text\tlabel\nHi\t1", "Text") == ["Hi"]
    with pytest.warns(MtpWarning, match="looks like a list"):
        assert read("p.csv", "prompt\n['a']") == ["['a']"]


BAD = [
    ("p.txt", "\ufeff", "holds no prompts"),
    ("p.jsonl", '{"prompt": "a"}\n{"prompt": ""}', "line 2: there is no prompt"),
    ("p.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "line 1: invalid JSON"),
    ("p.json", '[\n {"prompt": "Hi"},\n {"prompt": "Yo" "category": "x"}\n]\n', "line 3: invalid JSON"),
    ("p.json", '[\n {"prompt": "Hi"},\n', "invalid JSON"),
    ("p.jsonl", '{"turns": ["a", ""]}', "line 1: there is no prompt"),
    ("p.jsonl", '{"prompt": "a", "category": "\\ud800"}', "not valid Unicode"),
    ("p.csv", 'prompt\n"One\nTwo', "line 2: .*check its quotes"),
    ("p.csv", 'prompt\n"Hello" means what?', "line 2: .*check its quotes"),
    ("p.csv", "text\nWhy?", "no `prompt` column.*--prompt-field"),
    ("p.csv", 'category,prompt\na,"One\nline"\na,One, two', "line 4: more cells"),
    ("p.csv", "prompt,Prompt\na,b", "two columns"),
    ("p.csv", "turns\n['a' 'b']", "not a list in JSON"),
    ("p.yaml", "- prompt: Hello", "not read from .yaml"),
    ("p.txt", gzip.compress(LINES, mtime=0), "is not text"),
    ("p.jsonl.gz", gzip.compress(LINES)[:-9], "cannot unpack"),
    ("p.jsonl.zst", pa.compress(LINES, "zstd", asbytes=True)[:-9], "cannot unpack"),
    ("p.jsonl.gz", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("p.zip", zipped("a.jsonl", "b.jsonl"), "holds 2 files"),
    ("p.parquet", parquet(pa.table({"prompt": TEXTS}))[:-9], "as Parquet"),
    ("p.parquet", parquet(pa.table({"prompt": ["a", None]})), "row 2: there is no prompt"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD, ids=[words for *_, words in BAD])
def test_bad_files(read, name, content, words):
    with pytest.raises(MtpError, match=words):
        read(name, content)


def test_the_size_limit_is_of_what_is_unpacked(read):
    with pytest.raises(MtpError, match="is over 64 MiB"):
        read("p.txt.gz", gzip.compress(b"a" * 2**20) * 1000)
    repeated = pa.table({"prompt": pa.DictionaryArray.from_arrays(pa.array([0] * 1000), ["a" * 2**20])})
    for store_schema in (False, True):
        with pytest.raises(MtpError, match="is over 64 MiB"):
            read("p.parquet", parquet(repeated, store_schema=store_schema))
    with pytest.raises(MtpError, match=r"line 2: .* the limit is 16,777,216"):
        read("p.txt", "a\n" + "a" * (MAX_BYTES // 4 + 1))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "a\n\n\nb\nc\n\n"),
        ("p.jsonl", '{"prompt": "a"}\n' * 3),
        ("p.json", '["a", "b", "c"]'),
        ("p.json", '{"prompts": ["a", "b", "c"]}'),
        ("p.csv", 'id,prompt\n1,"a\nb"\n,\n2,b\n3,c\n,\n'),
        ("p.parquet", parquet(pa.table({"prompt": list("abc")}))),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
def test_records_are_counted_exactly(read, name, content):
    assert len(read(name, content, None, 3)) == 3
    with pytest.raises(TooManyPrompts):
        read(name, content, None, 2)


TEXT = st.text(st.sampled_from('ab é,;\t"\n#') | st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1)


@given(st.lists(TEXT.map(str.strip).filter(bool), min_size=1))
def test_any_text_survives_every_format(tmp_path_factory, texts):
    folder, frame = tmp_path_factory.mktemp("prompts"), pd.DataFrame({"category": "c", "prompt": texts})
    frame.to_json(folder / "p.jsonl", orient="records", lines=True, force_ascii=False)
    frame.to_json(folder / "p.json", orient="records", indent=1)
    frame.to_parquet(folder / "p.parquet")
    frame.to_csv(folder / "p.txt", sep="\t", encoding="utf-16", index=False)
    with (folder / "p.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("category", "prompt"), *(("c", text) for text in texts)])
    for path in folder.iterdir():
        assert [prompt.content for prompt in read_prompts(path)] == texts, path.name
    assert [prompt.content for prompt in read_json_lines(as_json_lines(frame, "a frame"), "a frame")] == texts


PIECES = ["prompt", '"prompt"', "turns", '"role"', "a", "1", "null", *'{}[]:,;"\n\t\0é', " "]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(["p.txt", "p.csv", "p.tsv", "p.json", "p.parquet", "p.gz"]))
def test_any_file_is_read_or_refused(tmp_path_factory, pieces, name):
    (path := tmp_path_factory.mktemp("prompts") / name).write_text("".join(pieces), "utf-8")
    with contextlib.suppress(MtpError), warnings.catch_warnings(action="ignore"):
        assert all(json.dumps(prompt.content) and prompt.text for prompt in read_prompts(path))


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("p.csv", 'prompt\n"Convert this:\nquestion,answer\n2+2,4"\n', "Convert this:\nquestion,answer\n2+2,4"),
        ("p.csv", "prompt,messages\nHi,\"[{'a': 1}\n {'a': 2}]\"\n", "Hi"),
        (
            "p.jsonl",
            '{"turns": 2, "messages": [{"role": "user", "content": "Hi"}]}',
            [{"role": "user", "content": "Hi"}],
        ),
    ],
)
def test_what_only_looks_like_a_header_or_the_prompts_field(read, name, content, wanted):
    assert read(name, content) == [wanted]


def test_a_quoted_header_cell_is_one_column(read):
    with pytest.raises(MtpError, match="more cells than the header"):
        read("p.csv", '"notes, misc",prompt\nx,One, two\n')
