"""What this machine can test."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"

needs_mlx = pytest.mark.skipif(find_spec("mlx_lm") is None, reason="MLX is not installed")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference material is not beside the checkout")
BACKENDS = ["cpu", pytest.param("mlx", marks=needs_mlx)]
MOSTLY_CPU = ["cpu", pytest.param("mlx", marks=[needs_mlx, pytest.mark.thorough])]  # for tests that are long on MLX


def first_only(*cases, count=1):
    """Cases for `parametrize`, of which those after the first `count` are thorough."""
    rest = (case if isinstance(case, tuple) else (case,) for case in cases[count:])
    return [*cases[:count], *(pytest.param(*case, marks=pytest.mark.thorough) for case in rest)]


def as_flags(settings):
    return [str(part) for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", value)]


def program(name):
    return str(Path(sys.executable).with_name(name))
