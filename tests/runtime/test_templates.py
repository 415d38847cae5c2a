"""Templates render as in transformers, and one that runs away is stopped."""

import pytest
from transformers import AutoTokenizer

from mtp.model import DEMO
from mtp_kernels.errors import MtpError
from mtp_runtime.tokenizer import Tokenizer, folder_tokenizer

DEMOS, THEIRS = folder_tokenizer(DEMO), AutoTokenizer.from_pretrained(DEMO)
MESSAGES = [
    {"role": "user", "content": "é <b>", "name": None},
    {"role": "assistant", "content": None, "reasoning": "Hm."},
    {"role": "user", "content": "Go"},
]


def render(template, **variables):
    return Tokenizer(DEMOS.backend, template, DEMOS.special, DEMO).render(MESSAGES, variables)


@pytest.mark.parametrize(
    "template",
    [
        "{% set x = 1 %}{%- generation -%} {% set x = 2 %}{{ messages[0].content }}{{ x }}{% endgeneration %}{{ x }}",
        "{{ tools is none }} {{ documents is none }} {{ other is defined }} {{ add_generation_prompt }}",
        "{{ messages[0] | tojson }} {{ messages[0] | tojson(true, 2) }} {{ messages[0] | tojson(sort_keys=true) }}",
        "{{ [1, 2] | tojson(separators=(',', ':')) }} {{ messages | map('tojson') | join(',') }}",
        "{{ messages[1].reasoning_content }} {{ messages[1].thinking }} {{ messages[1].content is defined }}",
        "{{ reasoning_effort }} {{ eos_token }} {{ pad_token }} {{ strftime_now('%Y') | length }}",
        "{% for m in messages if m.role %}\n  {{ loop.length }}{{ loop.last }}\n  {% break %}\n{% else %}x{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% set s %}a {{ 2 ** 3 * 2 % 5 }}{% endset %}{% filter upper %}{{ s ~ '-' * 2 }}{% endfilter %}",
        "{{ '%5s' % 'a' }}{{ '{:>4}'.format(1) }}{{ 'a\\nb' | indent(2) }}{{ dict(name=1, value=2) | items | list }}",
        "{% macro m(x) %}{{ caller() }}{{ x | default(10 ** 12) }}{% endmacro %}{% call m() %}c{% endcall %}",
    ],
)
def test_a_template_renders_as_in_transformers(template):
    variables = {"reasoning_effort": "low", "pad_token": "given"}
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    assert render(template, **variables) == THEIRS.apply_chat_template(MESSAGES, **options, **variables)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}", "ran for"),
        ("{% macro m(n) %}{% if n %}{% set x = [m(n - 1), m(n - 1)] %}{% endif %}{% endmacro %}{{ m(60) }}", "ran for"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion|ran for"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 10000000000 }}", "makes over"),
        ("{{ (['a' * 999999] * 999999) | length }}", "makes over"),
        ("{% set s = 'a' * 999999 %}{% for a in range(99999) %}{{ s }}{% endfor %}", "makes over"),
        ("{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "makes over"),
        ("{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}", "makes over"),
        ("{{ 'a' | center(10000000000) }}", "makes over"),
        ("{{ 'a'.ljust(10000000000) }}", "makes over"),
        ("{{ '%2000000000d' % 1 }}", "makes over"),
        ("{{ '{:>2000000000}'.format(1) }}", "makes over"),
        ("{% set s = 'a' * 999999 %}{{ s.replace('a', s) }}", "makes over"),
        ("{{ range(99999) | join('a' * 999999) }}", "makes over"),
        ("{{ raise_exception('two\\nlines') }}", r"refuses these messages \(two lines\)"),
        ("{{ 1 }}" * 40_000, "characters long"),
    ],
    ids=lambda text: text[:40],
)
def test_a_template_that_runs_away_is_stopped(template, cause, monkeypatch):
    monkeypatch.setattr("mtp_runtime.templates._SECONDS", 0.05 if "ran for" in cause else 5)
    with pytest.raises(MtpError, match=cause):
        render(template)


def test_a_variable_that_asks_for_another_kind_of_rendering_is_refused():
    assert render("{{ add_generation_prompt }}", add_generation_prompt=False) == "False"
    with pytest.raises(MtpError, match="continue_final_message"):
        render("", continue_final_message=True)
