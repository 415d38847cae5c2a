"""Numbers whose commas, points or spaces could be read in two ways."""

import re
from typing import Any

DECIMAL_COMMA = "that could be one number or several; write decimals with a point, and put a space after a list's comma"
_SEVERAL = "that could be one number or several; leave out the comma or space in a number, and list with `, `"
_THOUSANDS = re.compile(r"[1-9](,\d{3})+|(16,384|32,768|65,536|131,072|262,144)")
_GROUP = re.compile(r"(?<![\d.])\d{1,3}[,\s]0\d\d(?![\d.])")  # no number in a list begins with a zero
_WHOLE_LISTS = ("0,1", "0,2", "1,2")  # the pairs that people sweep, of settings that take fractions


def is_decimal_comma(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*,\d+", text.strip()))


def _is_plain_list(word: str) -> bool:
    """Whether whole numbers between commas can only be a list: three or more that ascend, or a usual pair."""
    numbers = word.split(",")
    return word in _WHOLE_LISTS or (len(numbers) > 2 and numbers == list(map(str, sorted({*map(int, numbers)}))))


def refuse_unclear_list(text: str, kind: type) -> None:
    """Raises ValueError for a list of numbers in which a comma or a space may be part of one."""
    if kind is int and _GROUP.search(text):
        raise ValueError(_SEVERAL)
    words = (word.strip("[],;") for word in text.split() if kind is float)
    if any(re.fullmatch(r"[-+]?\d+(,\d+)+", word) and not _is_plain_list(word) for word in words):
        raise ValueError(DECIMAL_COMMA)


def refuse_unclear_text(text: str, kind: type) -> None:
    """As `refuse_unclear_list`, for text that need not be a list at all."""
    if _THOUSANDS.fullmatch(text.strip()):
        raise ValueError(_SEVERAL if kind is not float else DECIMAL_COMMA)
    refuse_unclear_list(text, kind)


def whole(value: Any) -> Any:
    """The value, unless its point may be a thousands separator."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value.strip()):
        raise ValueError("that point could mark thousands or decimals; leave it out")
    return value
