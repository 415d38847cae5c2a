import functools
import json
import os
import shutil
import sys
import tomllib
from typing import NamedTuple

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(kind) is a folder that tests must not change; `bits` and `layout` convert it."""
    import gemma
    import tiny
    from mtp.tools.convert import convert

    root = tmp_path_factory.mktemp("models")

    def make(kind="moe", bits=None, layout=None, dtype=None):
        if not (bits or layout or dtype):
            return built(kind)
        target = root / f"{kind}-{bits}-{dtype}.{layout}"
        flags = {"dtype": dtype, "bits": bits, "group": bits and 32, "layout": layout}
        if not target.exists():
            convert(str(built(kind)), target, **flags, head=None, head_norms="auto", progress=lambda *_: None)
        return target

    built = functools.cache(lambda kind: (gemma if kind in gemma.KINDS else tiny).build(root / kind, kind))
    return make


@pytest.fixture(scope="session")
def seeing_model(tiny_model, tmp_path_factory):
    """seeing_model(kind) is `tiny_model(kind)` with a vision tower."""
    import seeing

    root = tmp_path_factory.mktemp("seeing")
    built = functools.cache(lambda kind: seeing.build(tiny_model(kind), root / kind))
    return lambda kind="moe": built(kind)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The message of a proper refusal: status 2, one line, and nothing on standard output."""
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        return self.err


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """command("mtp", ...) runs a command line in this process, from an empty folder."""
    from mtp import cli
    from mtp_experiments import cli as bench_cli

    monkeypatch.chdir(tmp_path)

    def run(program, *arguments):
        monkeypatch.setattr("sys.argv", [program, *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            {"mtp": cli, "mtp-bench": bench_cli}[program].main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def short(tmp_path):
    """The settings of a sweep that takes a moment."""
    (tmp_path / "prompts.txt").write_text("Explain: lists\nContinue the story: It was late.\n")
    return {"prompts": tmp_path / "prompts.txt", "max_tokens": 6, "backend": "cpu", "out": tmp_path / "run"}


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The folder of a sweep of the demo's siblings, which tests must not change."""
    from mtp_experiments import run_sweep

    folder = tmp_path_factory.mktemp("recorded")
    run_sweep(block_size=[2, 4], record=5, sample=8, max_tokens=32, backend="cpu", threads=1, out=folder)
    return folder


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Puts tests/support/plugin on the path as an installed package, for this process and its children."""
    from environment import ROOT

    site = shutil.copytree(ROOT / "tests/support/plugin", tmp_path / "site")
    project = tomllib.loads((site / "pyproject.toml").read_text())["project"]
    (record := site / "my_drafters-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my-drafters\nVersion: 1\n")
    groups = project["entry-points"].items()
    lines = [line for group, named in groups for line in (f"[{group}]", *map(" = ".join, named.items()))]
    (record / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(site)
    sys.modules.pop("my_drafters", None)  # an earlier test's copy
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def pytest_configure(config):
    """Gives each of pytest-xdist's workers cores of its own, as thread pools that share cores wait for each other."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), worker["workercount"]
        os.sched_setaffinity(0, cores[int(worker["workerid"].removeprefix("gw")) % count :: count] or cores)


def pytest_addoption(parser):
    parser.addoption("--fuzz-cases", type=int, default=150, help="seeded cases for each fuzz test")
    parser.addoption("--llama-cpp", metavar="DIR", help="llama.cpp's programs, to check written GGUF files with")


@pytest.fixture
def fuzz_cases(request):
    return request.config.getoption("--fuzz-cases")
