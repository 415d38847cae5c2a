"""Tables."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from mtp.terminal import print_table

WORDS = st.text("abc[/]:日é", min_size=1, max_size=40)


@given(st.integers(1, 14).flatmap(lambda n: st.lists(st.lists(WORDS, min_size=n, max_size=n), min_size=2, max_size=4)))
def test_a_table_fits_80_columns_and_loses_nothing(rows):
    print_table([["arm", *row] for row in rows], right_from=1, file=(file := io.StringIO()))
    assert max(map(cell_len, file.getvalue().splitlines())) <= 80
    for character in "bc[/]:日é":
        assert file.getvalue().count(character) == sum(cell.count(character) for row in rows for cell in row)


@pytest.mark.slow
def test_the_commands_tables_fit(command, recorded):
    lines = [("replay", recorded), ("compare", recorded, recorded), (recorded / "config.yaml", "--dry-run")]
    for arguments in lines:
        table = [line for line in command("mtp-bench", *arguments).out.splitlines() if "  " in line]
        assert len(table) > 3 and max(map(len, table)) <= 80
