"""What the layout promises, beyond the order of imports."""

import ast
import re

import pytest

from environment import ROOT
from mtp_runtime.families import families

PACKAGES = ("kernels/mtp_kernels", "runtime/mtp_runtime", "mtp", "experiments/mtp_experiments")
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def files_with(wanted):
    return {name for name, tree in TREES.items() if any(map(wanted, ast.walk(tree)))}


def test_only_a_familys_file_names_it():
    names = {name for f in families().values() for name in (f.name, f.gguf_name, f.drafter_type) if name}
    found = files_with(lambda node: isinstance(node, ast.Constant) and node.value in names)
    # GGUF gives some of the same names to ways of splitting text.
    assert {name for name in found if "/families/" not in name} <= {"runtime/mtp_runtime/read/gguf_tokenizer.py"}


def test_no_code_asks_for_a_back_ends_name():
    def compares(node):
        return isinstance(node, ast.Compare) and re.search(r"(backend|ops\.name)\W* [!=]= '", ast.unparse(node))

    assert files_with(compares) == {"kernels/mtp_kernels/backends/__init__.py"}


@pytest.mark.parametrize("name", ["min_p", "frequency_penalty"])
def test_a_sampling_setting_is_named_where_it_is_declared_and_used(name):
    found = {path for path, tree in TREES.items() if re.search(rf"\b{name}\b", ast.unparse(tree))}
    # These list the keys of stored formats, ours and others', which a new setting of ours does not change.
    formats = ("storage/migrations.py", "read/generation_config.py", "read/gguf_names.py")
    assert {path for path in found if not path.endswith(formats)} == {"mtp/settings.py", "mtp/speculation/sampling.py"}
