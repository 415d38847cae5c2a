import difflib
import json

import pytest

from environment import ROOT
from mtp import MtpError, MtpWarning
from mtp.prompt_files import read_prompts
from mtp_experiments import run_sweep, summarize
from mtp_experiments.analysis.scores import Scorer
from replies import call


def score(reply, reference, name="auto", **fields):
    return Scorer(name)({"prompt": "", "text": reply, "reference": reference, "fields": json.dumps(fields)})["score"]


@pytest.mark.parametrize(
    ("reply", "reference", "wanted"),
    [
        ("<think>Rome?</think>\n **paris**.", "Paris", 1),
        ("<think>Paris", "Paris", 0),
        ("Paris, I think", "Paris", 0),
        ("3 + 4 makes $1,250.00.", "So 5 * 250\n#### 1250", 1),
        ("\\boxed{\\frac{1}{2}} of the 8", "0.5", 1),
        ("It is 10-3", "-3", 0),
        ("It falls to \u22123 degrees", "-3", 1),
        ("12, or rather 13", "12", 0),
        ("none", "0", 0),
    ],
)
def test_exact_answers_and_final_numbers(reply, reference, wanted):
    assert score(reply, reference) == wanted


def block(old, new):
    return f"```\n<<<<<<< SEARCH\n{''.join(old)}=======\n{''.join(new)}>>>>>>> REPLACE\n```\n"


def test_every_shipped_edit_is_solved_by_difflibs_blocks_and_by_no_near_miss():
    for prompt in read_prompts(ROOT / "configs/prompts/edits.jsonl"):
        file, (wanted,) = json.loads(prompt.fields)["file"], prompt.references
        old, new = file.splitlines(True), wanted.splitlines(True)
        changes = [each[1:] for each in difflib.SequenceMatcher(None, old, new).get_opcodes() if each[0] != "equal"]
        reply = "".join(block(old[a:b], new[c:d]) for a, b, c, d in changes)
        replies = (reply, reply.replace("\n", "\r\n"), wanted, block(old, old), reply.replace("SEARCH\n", "SEARCH\nx"))
        assert [score(each, wanted, file=file) for each in replies] == [1, 1, 0, 0, 0]
    assert score(block("a\n", "b\n"), "b\na\n", file="a\na\n") == 0  # it is ambiguous


def test_every_shipped_call_is_valid_in_both_forms_and_a_wrong_one_is_not():
    for prompt in read_prompts(ROOT / "configs/prompts/tool-calls.jsonl"):
        (reference,), tools = prompt.references, prompt.variables["tools"]
        name, arguments = json.loads(reference).values()
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        replies = (
            f"<tool_call>{reference}</tool_call>",
            call(name, **texts),
            call(name),
            call("other", **texts),
            "No.",
        )
        for wanted in (reference, None):
            assert [score(reply, wanted, tools=tools) for reply in replies] == [1, 1, 0, 0, 0]


def test_a_users_function_scores_and_its_failure_costs_only_the_score(quick):
    records = [{"prompt": "Explain: lists", "weight": 4}, {"prompt": "Explain: sets", "weight": 0}]
    with pytest.warns(MtpWarning, match="ZeroDivisionError"):
        trials = run_sweep(**quick, prompts=records, block_size=1, score=lambda reply, record: 20 / record["weight"])
    assert summarize(trials)[["trials", "scored", "score"]].to_numpy().tolist() == [[2, 1, 5]]
    with pytest.raises(MtpError, match="no prompt has"):
        run_sweep(**quick, score="edit")
