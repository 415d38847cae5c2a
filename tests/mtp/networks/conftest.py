import functools

import pytest

import tapped_heads
import tiny


@pytest.fixture(scope="session")
def head_folder(tmp_path_factory):
    """head_folder(name) is one of `tapped_heads.CONFIGS`, which tests must not change."""
    root = tmp_path_factory.mktemp("heads")
    return functools.cache(lambda name: tapped_heads.build(root / name, name))


@pytest.fixture(scope="session")
def trunk(tiny_model):
    return tiny.oracle(tiny_model("moe"))
