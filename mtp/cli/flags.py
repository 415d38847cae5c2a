"""Flags, made from the table of settings."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from typer import Context, Option

from mtp_kernels.errors import MtpError

from ..settings import Setting

Command = Callable[..., None]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Profile = Annotated[bool, Option("--profile", help="On cpu, show time and bytes by phase.")]
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def flag_names(setting: Setting) -> str:
    """Its flag, with a negative one if it is a switch that can be on by default."""
    has_negative = setting.kind is bool and setting.default is not False
    return f"{setting.flag}/--no-{setting.flag[2:]}" if has_negative else setting.flag


def parameter(setting: Setting, kind: Any, default: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, Option(flag_names(setting), **option)]
    return inspect.Parameter(setting.name, _KEYWORD, default=default, annotation=annotation)


def single_value(setting: Setting) -> inspect.Parameter:
    """The flag of a command that runs once. Its bounds are checked as it is read."""

    def check(value: Any) -> Any:
        return value if value is None else setting.parsed(value) if setting.words else setting.checked(value)

    kind = str if setting.words else setting.kind
    return parameter(setting, kind, setting.default, help=setting.help, metavar=setting.metavar, callback=check)


def with_flags(
    settings: Iterable[Setting], make: Callable[[Setting], inspect.Parameter] = single_value
) -> Callable[[Command], Command]:
    """Gives a command a flag for each setting, after its own. It receives them in its `**` parameter."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(make, settings)]

        def run(**values: Any) -> None:
            command(**values)

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def was_given(command_line: Context, name: str) -> bool:
    """Whether a flag was typed, even with the value that is its default."""
    source = command_line.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def whole_numbers(text: str, flag: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise MtpError(f"{flag} takes whole numbers separated by commas, not {text!r:.60}") from None
