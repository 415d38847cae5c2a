"""Which of MLX's devices a model runs on."""

from importlib.metadata import distributions

import mlx.core as mx

from ...errors import MtpError


def _why_no_gpu() -> str:
    builds = {str(each.name).replace("_", "-") for each in distributions()}
    cuda = min((name for name in builds if name.startswith("mlx-cuda-")), default=None)
    if cuda and "mlx-cpu" in builds:  # both hold libmlx.so, and the last to be installed wins
        return f"run `pip uninstall mlx-cpu && pip install --force-reinstall --no-deps {cuda}=={mx.__version__}`"
    return "check the NVIDIA driver" if cuda else "it needs Apple silicon, or an NVIDIA GPU and the `cuda` extra"


def open_device(name: str | None) -> mx.Device:
    """The device of that name, or MLX's default. From then on, the process multiplies float32 in full."""
    if name == "gpu" and not mx.is_available(mx.gpu):
        raise MtpError(f"MLX has no GPU here; {_why_no_gpu()}, or drop --device gpu")
    mx.config.update("MLX_ENABLE_TF32", 0)  # or M5 chips and CUDA keep 10 bits of each factor
    return mx.default_device() if name is None else mx.Device(getattr(mx, name))
