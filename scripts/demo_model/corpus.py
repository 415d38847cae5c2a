"""Turns four Debian packages into question-and-answer pairs."""

import ast
import random
import re
import struct
import subprocess
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PACKAGES = ("r-cran-janeaustenr", "python3.11-doc", "libpython3.11-stdlib", "libpython3.11-minimal")
ANSWER_CHARS = 380  # about 130 tokens, so that a whole exchange fits one training row
HELD_OUT_ONE_IN = 50


@dataclass(frozen=True)
class Exchange:
    category: str
    source: str  # the chapter or file: held-out data is split by it, not by exchange
    question: str
    answer: str

    @property
    def held_out(self) -> bool:
        return zlib.crc32(self.source.encode()) % HELD_OUT_ONE_IN == 0


def unpack_packages(folder: Path) -> Path:
    root = folder / "root"
    if not root.exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", *PACKAGES], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, folder / "partial"], check=True)
        (folder / "partial").rename(root)
    return root


def _r_character_vectors(path: Path) -> Iterator[list[str]]:
    """Reads an R lazy-load database whose objects are all plain character vectors."""
    rest = path.read_bytes()
    while rest:
        inflater = zlib.decompressobj()
        data = inflater.decompress(rest[4:])
        rest = inflater.unused_data
        (version,) = struct.unpack_from(">i", data, 2)
        at = 14 if version == 2 else 18 + struct.unpack_from(">i", data, 14)[0]
        _, count = struct.unpack_from(">ii", data, at)
        at += 8
        lines = []
        for _ in range(count):
            _, size = struct.unpack_from(">ii", data, at)
            lines.append(data[at + 8 : at + 8 + size].decode(errors="ignore"))
            at += 8 + size
        yield lines


def _stories(root: Path) -> Iterator[Exchange]:
    novels = _r_character_vectors(root / "usr/lib/R/site-library/janeaustenr/data/Rdata.rdb")
    for book, lines in enumerate(novels):
        chapters = re.split(r"(?im)^chapter \w+\s*$", "\n".join(lines).replace("_", ""))
        for number, chapter in enumerate(chapters[1:]):
            text = " ".join(chapter.split())
            sentences = re.split(r'(?<!Mr\.)(?<!Mrs\.)(?<!Dr\.)(?:(?<=[.?!])|(?<=[.?!]")) (?=["A-Z])', text)
            opening, answer = sentences[0], ""
            for sentence in sentences[1:]:
                if not opening:
                    opening = sentence
                    continue
                answer = f"{answer} {sentence}".strip()
                if len(answer) >= ANSWER_CHARS:
                    spoken = opening.startswith('"')
                    request = "Continue the conversation" if spoken else "Continue the story"
                    question = f"{request}: {' '.join(opening.split()[-28:])}"
                    yield Exchange("dialogue" if spoken else "story", f"{book}/{number}", question, answer)
                    opening, answer = "", ""


def _functions(root: Path) -> Iterator[Exchange]:
    library = root / "usr/lib/python3.11"
    for path in sorted(library.rglob("*.py")):
        if path.is_symlink() or {"encodings", "test"} & set(path.parts):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef):
                continue
            summary = ast.get_docstring(node)
            if summary:
                node.body = node.body[1:]
            node.decorator_list = []
            code = ast.unparse(node)
            if len(code) >= 160:
                purpose = " ".join((summary or "").split("\n\n")[0].split()[:24])
                question = f"Write a Python function {node.name}. {purpose}".strip()
                yield Exchange("code", str(path.relative_to(library)), question, f"```python\n{code}\n```")


def _manual(root: Path) -> Iterator[Exchange]:
    pages = root / "usr/share/doc/python3.11/html/_sources"
    for section in ("faq", "howto", "library", "reference", "tutorial"):
        for path in sorted((pages / section).glob("*.rst.txt")):
            topic, answer = "Python", ""
            for block in re.split(r"\n\s*\n", path.read_text()):
                title = re.match(r"(.+)\n[-=^~*]{4,}$|\s*\.\. (?:function|class|method):: ([\w.]+)", block)
                text = " ".join(re.sub(r":[\w:]+:`[~!.]?|[`*]", "", block).split())
                if title:
                    topic, answer = re.sub(r":\w+:|`", "", title[1] or title[2]), ""
                elif re.fullmatch(r"[A-Z][^|=>]{60,}\.", text):
                    answer = f"{answer} {text}".strip()
                    if len(answer) >= ANSWER_CHARS * 0.7:
                        yield Exchange("explain", f"{section}/{path.name}", f"Explain: {topic}", answer)
                        answer = ""


def exchanges(root: Path) -> list[Exchange]:
    """Every exchange, in a seeded order."""
    found = [*_stories(root), *_functions(root), *_manual(root)]
    random.Random(0).shuffle(found)
    return found
