"""Errors in OpenAI's shape."""

import traceback
from typing import Any

from mtp_kernels.errors import MtpError

from ..terminal import note

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def logged(error: BaseException) -> ApiError:
    """Logs a failure, and gives what its client is told."""
    if not isinstance(error, MtpError | MemoryError):
        traceback.print_exception(error)
    note(f"error: {(message := str(error) or type(error).__name__)}")
    return ApiError(500, message)


def unsupported(param: str, fix: str) -> ApiError:
    return ApiError(400, f"{param:.80} is not supported, and would change the answer; {fix}", param, "unsupported")
