"""A resumable training loop with a time budget."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_kernels.errors import MtpError

from .storage import loading, save_arrays

SAVE_EVERY_S = 30
_WORK_PER_SAVE = 20  # a large state is saved less often


class Progress(NamedTuple):
    steps: int = 0
    seconds: float = 0
    loss: float = 0  # a running mean


def orthogonalize(update: Tensor) -> Tensor:
    """Five Newton-Schulz steps over the last two axes, with Keller Jordan's coefficients."""
    if update.shape[-2] > update.shape[-1]:
        return orthogonalize(update.mT).mT
    x: Tensor = update / (update.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def _is_hidden_matrix(name: str, weight: Tensor) -> bool:
    return weight.ndim >= 2 and min(weight.shape[-2:]) >= 64 and not any(n in name for n in ("embed", "lm_head"))


class Optimizer:
    """Muon on hidden matrices and Adam on the rest. It takes up whatever `path` holds.

    torch.optim.Muon cannot serve: it refuses stacked experts and always multiplies in BF16, which most CPUs emulate.
    """

    def __init__(self, weights: Mapping[str, Tensor], path: Path, products: torch.dtype = torch.float32) -> None:
        self._weights, self._path, self._products = weights, path, products
        self._means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self._squares = {n: torch.zeros_like(w) for n, w in weights.items() if not _is_hidden_matrix(n, w)}
        self.progress = Progress()
        if path.exists():
            with loading(path) as (arrays, facts):
                for name, tensor in self._stored().items():
                    tensor.copy_(torch.tensor(arrays[name].reshape(tensor.shape)))
                self.progress = Progress(int(facts["steps"]), float(facts["seconds"]), float(facts["loss"]))

    def _stored(self) -> dict[str, Tensor]:
        kinds = {"weight": self._weights, "mean": self._means, "square": self._squares}
        return {f"{kind}/{name}": t.detach() for kind, tensors in kinds.items() for name, t in tensors.items()}

    def _save(self) -> None:
        save_arrays(self._path, {name: t.cpu().numpy() for name, t in self._stored().items()}, self.progress._asdict())

    @torch.no_grad()
    def _update(self, rate: float, step: int) -> None:
        for name, weight in self._weights.items():
            gradient, weight.grad = weight.grad, None
            if gradient is None:
                continue
            mean = self._means[name].lerp_(gradient, 0.1)
            if name in self._squares:
                square = self._squares[name].lerp_(gradient.square(), 0.02) / (1 - 0.98**step)
                weight.addcdiv_(mean, square.sqrt() + 1e-8, value=-2 * rate / (1 - 0.9**step))
            else:
                update = orthogonalize(gradient.lerp(mean, 0.9).to(self._products))
                weight.mul_(1 - 0.1 * rate).sub_(update, alpha=0.2 * rate * max(weight.shape[-2:]) ** 0.5)

    def run(
        self,
        loss_at: Callable[[int], Tensor],
        *,
        seconds: float,
        rate: float,
        steps: int | None = None,
        report: Callable[[Progress, float], None],
    ) -> Progress:
        """Trains, at a rate that falls to zero as the time or the steps run out. `report` is told the share done."""

        def done() -> float:
            return self.progress.steps / steps if steps else self.progress.seconds / seconds

        save_at = self.progress.seconds + SAVE_EVERY_S
        while done() < 1 and self.progress.seconds < seconds:
            started, (step, spent, mean_loss) = time.monotonic(), self.progress
            loss = loss_at(step)
            loss.backward()
            if not math.isfinite(torch.nn.utils.clip_grad_norm_(list(self._weights.values()), 1.0)):
                raise MtpError(f"training diverged at step {step + 1}; start again with a lower --learning-rate")
            self._update(rate * min((step + 1) / 15, 1.0, (1 - done()) / 0.6), step + 1)
            mean_loss += (loss.item() - mean_loss) / min(step + 1, 20)
            self.progress = Progress(step + 1, spent + time.monotonic() - started, mean_loss)
            if self.progress.seconds >= save_at or done() >= 1 or self.progress.seconds >= seconds:
                started = time.monotonic()
                self._save()
                save_at = self.progress.seconds + max(SAVE_EVERY_S, _WORK_PER_SAVE * (time.monotonic() - started))
            report(self.progress, min(done(), 1))
        return self.progress
