"""A run's trials, with each analysis of them made at most once."""

from functools import cached_property
from typing import Any

import pandas as pd

from ..analysis.groups import ORDER, is_spec_bench
from ..analysis.prediction import prediction_rows
from ..analysis.routing import RoutingFigures
from ..analysis.served import rival_rows
from ..analysis.summary import arm_rows, checked
from ..analysis.tokens import token_rows

Row = dict[str, Any]


class Findings:
    def __init__(self, trials: pd.DataFrame) -> None:
        self.trials = checked(trials).sort_values("arm_index", kind="stable", ignore_index=True)

    @cached_property
    def arms(self) -> list[Row]:
        return arm_rows(self.trials)

    @cached_property
    def predictions(self) -> list[Row]:
        return prediction_rows(self.trials, self.arms)

    @cached_property
    def categories(self) -> list[Row]:
        return arm_rows(self.trials, ["category"])

    @cached_property
    def groups(self) -> list[Row]:
        """Spec-Bench's, in the form of categories; none for another set."""
        rows = arm_rows(self.trials, ["group"]) if is_spec_bench(self.trials.category) else []
        place = {arm["arm"]: at for at, arm in enumerate(self.arms)}
        rows.sort(key=lambda row: (place[row["arm"]], ORDER.index(row["group"])))
        return [row | {"category": row["group"]} for row in rows]

    @cached_property
    def rivals(self) -> list[Row]:
        return rival_rows(self.trials)

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """The drafts whose ancestors were accepted; of the trials that have the token pass, if any do."""
        noted = self.trials[self.trials.draft_entropy.notna()]
        rows = token_rows(noted if len(noted) else self.trials)
        return rows[rows.judged]

    @cached_property
    def routing(self) -> RoutingFigures:
        return RoutingFigures(self.trials)

    @property
    def prompts(self) -> int:
        return len(self.trials[["prompts", "prompt_index"]].drop_duplicates())

    @property
    def subject(self) -> str:
        names = list(dict.fromkeys(name.rstrip("/").rpartition("/")[2] for name in self.trials.original.unique()))
        rest = names[2] if len(names) == 3 else f"{len(names) - 2} more"
        text = " and ".join(names) if len(names) <= 2 else f"{', '.join(names[:2])} and {rest}"
        return text + " (synthetic)" * bool(self.trials.synthetic.any())
