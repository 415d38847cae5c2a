"""The folder of a head that is not MTP's: DFlash, DFlash 2, DSpark, EAGLE-3 or Gemma 4's assistant."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..checkpoint import HeadWeights, Wiring
from ..config import ModelConfig
from ..files import read_json
from ..head_kinds import kind_in_config
from ..head_kinds.assistant import POSITIONS, AssistantDesign
from ..head_kinds.base import NESTED_LAYERS, SECTIONS, Design, flattened
from ..keys import Keys
from ..schema import Tensors, with_suffix
from .config_json import config_warnings, parse_config
from .safetensors_layout import listing, shard_names
from .safetensors_names import TensorFiles
from .safetensors_schema import take
from .safetensors_weights import weight_name

_ANY_DEPTH = 1024


def _settings(path: Path) -> Keys:
    origin = (path if path.is_dir() else path.parent) / "config.json"
    return Keys(read_json(origin, optional=True), origin)


def describes_drafter(path: Path) -> bool:
    """Whether a folder, or one of its main files, is that of such a head."""
    is_its_own = path.is_dir() or path.match("model*.safetensors") or path.name == "config.json"
    return is_its_own and kind_in_config(_settings(path)) is not None


def read_design(settings: Keys, depth: int | None = None) -> tuple[Design, list[str]]:
    """What a config describes, and warnings. Without `depth`, the target's count of layers, its taps are a guess."""
    kind, keys = kind_in_config(settings), flattened(settings)
    assert kind
    layers = kind.body_settings(settings)
    if "speculators_model_type" in settings.values and NESTED_LAYERS not in settings.values:
        raise settings.refuse(NESTED_LAYERS, "an object with the sizes of its layers")
    body = parse_config(layers, settings.origin)
    design = kind.from_config(keys, body, depth or keys.size("num_target_layers", _ANY_DEPTH))

    known, warnings = {*kind.section_keys.split(), *kind.fixed}, config_warnings(Keys(layers, settings.origin))
    unknown = [f"{section}.{key:.40}" for section in SECTIONS for key in settings.section(section) if key not in known]
    if unknown:
        warnings.append(
            f"{settings.origin}: mtp-bench does not apply {', '.join(unknown[:8])}; acceptance may be lower"
        )
    return design, warnings


def _offsets(source: TensorFiles, design: Design) -> Tensors:
    """`d2t`: what each row of its `lm_head` adds to its number to get the target's token. `t2d` marks those tokens."""
    size, vocabulary = design.draft_vocabulary, design.body.vocabulary
    is_reduced = size < vocabulary
    offsets = source.array("d2t") if is_reduced or "d2t" in source.arrays else np.zeros(size, np.int64)
    if "d2t" in source.arrays:
        source.expect("d2t", (size,))
    ids = np.arange(size) + offsets.astype(np.int64) if offsets.dtype.kind in "iu" else np.array([-1])
    valid = ids[0] >= 0 and ids[-1] < vocabulary and (np.diff(ids) > 0).all()
    if "t2d" in source.arrays:
        source.expect("t2d", (vocabulary,))
        marked = np.flatnonzero(source.array("t2d"))
        valid = valid and (not len(marked) or np.array_equal(marked, ids))  # a sketch's marks nothing
    if not valid:
        raise MtpError(
            f"{source.origin}: d2t must hold whole-number offsets to ascending token ids, those that t2d marks; "
            "download the head again"
        )
    return {"d2t": Weight.of(offsets.astype(np.float32))} if is_reduced else {}


def _tensors(source: TensorFiles, design: Design) -> Tensors:
    def stored(ours: str) -> str | None:
        present = (n for n in design.stored_names(ours) if weight_name(source, n) or with_suffix(n) in source.arrays)
        return next(present, None)

    needs_output = design.draft_vocabulary < design.body.vocabulary
    tables = {n: spec for n, spec in design.tables().items() if stored(n) or (n == "lm_head" and needs_output)}
    tensors: Tensors = {}
    for ours, spec in (design.schema() | tables).items():
        (tensors[ours],) = take(source, {stored(ours) or design.stored_names(ours)[0]: spec}).values()
    tensors |= _offsets(source, design)
    source.refuse_unused(lambda name: not name.startswith(design.unread), design.title)
    return tensors


def refuse_misfit(place: Path, trunk: ModelConfig, sizes: Mapping[str, int], design: Design | None = None) -> None:
    """Refuses a head that is for a model of other `sizes`, or whose design does not suit this one."""
    ours = {size: getattr(trunk, size) for size in sizes}
    causes = (f"its {size} is {its}, this model's {ours[size]}" for size, its in sizes.items() if its != ours[size])
    if cause := next(causes, design and design.misfit(trunk)):
        raise MtpError(f"{place} is the head of another model ({cause}); use the head that belongs to this model")


def first_wiring(design: Design) -> Wiring:
    """How a head is fed unless the user says otherwise."""
    return Wiring(position=POSITIONS[0]) if isinstance(design, AssistantDesign) else Wiring(taps=design.taps)


def open_drafter(path: Path, trunk: ModelConfig | None) -> HeadWeights:
    """The head in that folder. Without a `trunk` it can be rewritten, but not run."""
    settings = _settings(path)
    folder, kind = settings.origin.parent, kind_in_config(settings)
    if trunk and kind:  # first, as another model's taps would be refused with a less useful message
        refuse_misfit(folder, trunk, kind.target_sizes(settings))
    design, warnings = read_design(settings, len(trunk.recurrent) if trunk else None)
    if trunk:
        refuse_misfit(folder, trunk, {}, design)
    files = [folder / name for name in shard_names(folder, listing(folder), lambda name: True)]
    if not files:
        raise MtpError(f"{folder} has no model.safetensors; download the weights (PyTorch .bin files are not read)")
    source = replace(TensorFiles.of(folder, files, design.body, settings), of_head=True)
    ours = Keys(settings.section("mtp_bench"), settings.origin)
    ours.choice("format_version", 1)
    return HeadWeights(
        _tensors(source, design),
        files[0],
        embedded=False,
        declared_norms="shifted",
        wiring=first_wiring(design),
        target=ours.section("target"),
        warnings=tuple(warnings),
        design=design,
    )
