"""How large a prompt set may be."""

from mtp_kernels.errors import MtpError

MAX_BYTES = 2**26  # once unpacked
MAX_PROMPTS = 1_000_000
MAX_RECORD = 2**24  # characters
MAX_COLUMNS = 1_000


class TooManyPrompts(MtpError):
    def __init__(self, source: object, most: int) -> None:
        super().__init__(f"{source} has over {most:,} prompts, which is the limit; split it")


def too_large(source: object, limit: int = MAX_BYTES) -> MtpError:
    size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
    return MtpError(f"{source} is over {size}; check that it is the right file, or use a part of it")


def check_record_length(length: int, place: str) -> None:
    if length > MAX_RECORD:
        raise MtpError(f"{place}: it has {length:,} characters, and the limit is {MAX_RECORD:,}; shorten it")
