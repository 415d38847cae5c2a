"""Spec-Bench's six groups of tasks, which its file gives as thirteen categories."""

import pandas as pd

_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_OTHERS = {
    "translation": "translation",
    "summarization": "summarization",
    "qa": "question answering",
    "math_reasoning": "math reasoning",
    "rag": "RAG",
}
_SPEC_BENCH = dict.fromkeys(_MT_BENCH, "multi-turn conversation") | _OTHERS
ORDER = list(dict.fromkeys(_SPEC_BENCH.values()))


def is_spec_bench(categories: pd.Series) -> bool:
    """Whether they are all Spec-Bench's, and not just MT-Bench's."""
    names = set(categories.dropna().unique())
    return names <= _SPEC_BENCH.keys() and not names.isdisjoint(_OTHERS) and len(names) > 1


def groups_of(categories: pd.Series) -> pd.Series:
    """Any other set's groups are its categories."""
    return categories.map(_SPEC_BENCH) if is_spec_bench(categories) else categories
