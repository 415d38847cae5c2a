"""Flags that override a sweep's settings. The config checks their values."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mtp import terminal

Values = list[str] | None  # an axis: repeat the flag, or, except for paths, separate the values with commas


def axis(description: str, metavar: str = "VALUES") -> Any:
    return Option(help=description, metavar=metavar)


Config = Annotated[Path | None, Argument(metavar="[CONFIG.yaml]", help="Settings; flags override them.")]
BlockSizes = Annotated[Values, axis("Rows verified per round (drafts + 1), such as 2,3,4 or auto. Default: 3.")]
Models = Annotated[Values, axis(f"{terminal.MODEL_HELP} Default: demo.", "MODEL")]
Prompts = Annotated[Values, axis("A JSON Lines, CSV or text file. Default: 24 bundled prompts.", "FILE")]
Categories = Annotated[Values, axis("Keep only the prompts of these categories.", "NAMES")]
Sample = Annotated[int | None, Option(help="Keep this many prompts, each category in proportion.")]
MaxTokens = Annotated[Values, axis("New tokens per trial at most. Default: 96.")]
Dtypes = Annotated[Values, axis("bfloat16, float16 or float32. Default: the checkpoint's.")]
DeriveSibling = Annotated[bool | None, Option("--derive-sibling", help="Also run the model's FP16 cast.")]
