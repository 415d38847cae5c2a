"""A trial's routing as it is stored: one compressed NumPy archive, in the `routing` column."""

import io
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp import MtpError
from mtp_runtime.routing import Routing

FORMAT_VERSION = 1


class Layers(NamedTuple):
    """Those that have experts: the trunk's, and then any of its head's."""

    numbers: NDArray[Any]  # the trunk's, among all of its layers
    experts: NDArray[Any]  # how many each has
    expert_bytes: NDArray[Any]  # what is read for one


class Visits(NamedTuple):
    """What a cache of experts would have been asked for. A visit is one layer in one pass, whoever made that."""

    layers: NDArray[Any]
    counts: NDArray[Any]  # of distinct experts
    experts: NDArray[Any]  # of all visits, end to end; each one's in the order of their last mention
    prefilling: NDArray[np.bool_]


@dataclass(frozen=True)
class RoutingRecord:
    layers: Layers
    prompt: Routing  # empty for an arm that drafts, whose baseline has it
    rounds: Routing  # of each round's first token and then its drafts, end to end
    visits: Visits

    def encoded(self) -> bytes:
        parts = {"layers": self.layers._asdict(), "visits": self.visits._asdict()}
        parts |= {"prompt": vars(self.prompt), "rounds": vars(self.rounds)}
        arrays = {f"{part}_{name}": array for part, named in parts.items() for name, array in named.items()}
        np.savez_compressed(file := io.BytesIO(), format_version=FORMAT_VERSION, **arrays)
        return file.getvalue()

    @classmethod
    def decoded(cls, stored: bytes) -> "RoutingRecord":
        try:
            with np.load(io.BytesIO(stored), allow_pickle=False) as arrays:
                if (version := int(arrays["format_version"])) > FORMAT_VERSION:
                    raise MtpError(f"the routing has format version {version}, too new to read; update mtp-bench")
                return cls(
                    Layers(*(arrays[f"layers_{name}"] for name in Layers._fields)),
                    Routing(arrays["prompt_experts"], arrays["prompt_weights"]),
                    Routing(arrays["rounds_experts"], arrays["rounds_weights"]),
                    Visits(*(arrays[f"visits_{name}"] for name in Visits._fields)),
                )
        except MtpError:
            raise
        except (ValueError, TypeError, KeyError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
            raise MtpError(f"a trial's routing is damaged ({error!s:.80}); run the sweep again") from error
