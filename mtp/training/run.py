"""`mtp train-head`: checks the request, then generates data, trains and writes the head."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.read.fingerprint import fingerprint, samples_of
from mtp_runtime.stable_text import stable_text

from ..model import checked_options, instantiate
from ..settings import LoadOptions
from .plan import make_plan
from .questions import FilePrompts, Questions, WrittenPrompts, digest
from .settings import TrainingSettings
from .storage import FORMAT_VERSION, claiming, is_claimed, save_json, stored_settings


def _refuse_foreign_folder(out: Path) -> None:
    if out.exists() and not (out.is_dir() and (is_claimed(out / "training") or not any(out.iterdir()))):
        raise MtpError(f"{out} exists and is not from `mtp train-head`; choose another --out")


def train_head(settings: TrainingSettings, say: Callable[[str], None] = lambda line: None) -> dict[str, Any]:
    """Trains a head. Returns the report, which is also written beside it. `say` is given lines of progress."""
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise MtpError("training needs torch; install the `train` extra: pip install '.[train]'") from error
    from .devices import choose_ops, refuse_oversized
    from .stages import gather, learn

    _refuse_foreign_folder(settings.out)
    ops = choose_ops(settings.device, settings.threads)
    work = settings.out / "training"
    cache = settings.cache or work / "data"
    loading: LoadOptions = {"backend": settings.backend, "threads": settings.threads}
    loading |= {"expert_cache": settings.expert_cache, "dtype": settings.dtype or stored_settings(cache).get("dtype")}
    dtype = checked_options(loading)["dtype"]
    plan = make_plan(settings)
    checkpoint, start = plan.target, plan.start
    refuse_oversized(checkpoint.config, plan.schema, ops)
    form = (settings.seed, settings.raw, settings.thinking)
    questions: Questions = (
        FilePrompts(checkpoint, settings.prompts, *form, settings.prompt_field)
        if settings.prompts
        else WrittenPrompts(checkpoint, *form)
    )
    source = {
        "model": digest([stable_text(checkpoint.config), fingerprint(checkpoint), sorted(checkpoint.stop_ids)]),
        "prompts": questions.identity,
        "max-tokens": settings.max_tokens,
        "dtype": dtype or checkpoint.dtype,
        "seed": settings.seed,
        "taps": list(plan.taps) or None,
    }
    recipe = {
        "head": start and digest([samples_of(start.tensors, ["fc"]), sorted(start.raw_norms), str(start.wiring)]),
        "kind": plan.design and plan.design.kind,
        "layers": plan.design and len(plan.design.body.recurrent),
        "dense-mlp": settings.dense_mlp,
        "drafts": plan.drafts,
        "learning-rate": settings.learning_rate,
    }
    with claiming(work, source | recipe, "--out"), claiming(cache, source, "--cache" if settings.cache else "--out"):
        data = gather(partial(instantiate, checkpoint, **loading), plan, questions, cache, settings, say)
        report = {
            "format_version": FORMAT_VERSION,
            "model": settings.model,
            "path": str(settings.out),
            "kind": plan.kind,
            "fine_tuned": start is not None,
            "prompts": str(settings.prompts or "model-written"),
            "device": ops.simd,
            "seed": settings.seed,
            **learn(plan, ops, data, work / "state.safetensors", settings, say),
        }
        save_json(settings.out / "report.json", report)
    return report


def report_table(report: dict[str, Any]) -> list[list[str]]:
    """Held-out survival by draft position."""
    rows = [["held out", *(f"draft {i + 1}" for i in range(len(report["held_out"]["survival"]))), "length", "rounds"]]
    for label, figures in (("before", report["held_out_before"]), ("trained", report["held_out"])):
        if figures:
            shares = (f"{share:.1%}" for share in figures["survival"])
            rows.append([label, *shares, f"{figures['acceptance_length']:.2f}", str(figures["rounds"])])
    return rows
