"""Errors in OpenAI's shape."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def unsupported(param: str, fix: str) -> ApiError:
    return ApiError(400, f"{param:.80} is not supported, and would change the answer; {fix}", param, "unsupported")
