"""A resumable training loop with a time budget."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

SAVE_EVERY_S = 120


def _orthogonalize(update: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps over the last two axes, with Keller Jordan's coefficients."""
    if update.shape[-2] > update.shape[-1]:
        return _orthogonalize(update.mT).mT
    x: torch.Tensor = update / (update.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def _is_hidden_matrix(name: str, weight: torch.Tensor) -> bool:
    return weight.ndim >= 2 and min(weight.shape[-2:]) >= 64 and not any(n in name for n in ("embed", "lm_head"))


def train(
    module: nn.Module, loss_at: Callable[[int], torch.Tensor], *, minutes: float, rate: float, path: Path
) -> None:
    """Muon on hidden matrices and AdamW on the rest; the rate falls to zero as the time runs out.

    torch.optim.Muon cannot serve: it refuses stacked experts and multiplies in BF16, which most
    CPUs emulate.
    """
    named = dict(module.named_parameters())
    momenta = {n: torch.zeros_like(w) for n, w in named.items() if _is_hidden_matrix(n, w)}
    adam = torch.optim.AdamW([w for n, w in named.items() if n not in momenta], betas=(0.9, 0.98), weight_decay=0)
    step, spent, budget = 0, 0.0, minutes * 60
    if path.exists():
        saved = torch.load(path)
        module.load_state_dict(saved["weights"])
        adam.load_state_dict(saved["adam"])
        momenta, step, spent = saved["momenta"], saved["step"], saved["spent"]
    saved_at = spent
    while spent < budget:
        started = time.monotonic()
        now = rate * min((step + 1) / 15, 1.0, (1 - spent / budget) / 0.6)
        loss = loss_at(step)
        module.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        adam.param_groups[0]["lr"] = 2 * now
        adam.step()
        with torch.no_grad():
            for name, momentum in momenta.items():
                weight = named[name]
                assert weight.grad is not None
                momentum.lerp_(weight.grad, 0.1)
                update = _orthogonalize(weight.grad.lerp(momentum, 0.9))
                weight.mul_(1 - 0.1 * now).sub_(update, alpha=0.2 * now * max(weight.shape[-2:]) ** 0.5)
        step, spent = step + 1, spent + time.monotonic() - started
        if step % 10 == 0:
            print(f"{path.stem}: step {step}, {spent / 60:.1f} min, loss {loss.item():.3f}", flush=True)
        if spent - saved_at > SAVE_EVERY_S or spent >= budget:
            progress = {"momenta": momenta, "step": step, "spent": spent}
            torch.save(
                {"weights": module.state_dict(), "adam": adam.state_dict(), **progress}, path.with_suffix(".tmp")
            )
            path.with_suffix(".tmp").replace(path)
            saved_at = spent
    print(f"{path.stem}: finished after {step} steps", flush=True)
