"""What a failed trial keeps of its exception."""

import traceback
from types import FrameType
from typing import Any

from mtp import MtpError

_OURS = ("mtp", "mtp_experiments", "mtp_runtime", "mtp_kernels", "contextlib")
_LONGEST_TRACEBACK = 20_000


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")).partition(".")[0]


def _origin(error: BaseException) -> str | None:
    """The last line that ran in the first file that is not ours, such as a plug-in's; or else the very last."""
    frames = list(traceback.walk_tb(error.__traceback__))
    foreign = [(f, line) for f, line in frames if _package(f) not in _OURS]
    own = [(frame, line) for frame, line in foreign if frame.f_code.co_filename == foreign[0][0].f_code.co_filename]
    if not frames or (isinstance(error, MtpError) and not own):
        return None
    frame, line = (own or frames)[-1]
    return f"{frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"


def failure(error: BaseException) -> dict[str, Any]:
    """The trial's row. `raised_at` is for the caller to pass on."""
    text = str(error) if isinstance(error, MtpError) else f"{type(error).__name__}: {error}"
    trace = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:] if error.__traceback__ else None
    row = {"status": "failed", "reason": " ".join(text.split())[:500], "traceback": trace, "raised_at": _origin(error)}
    return {key: value and value.encode(errors="replace").decode() for key, value in row.items()}
