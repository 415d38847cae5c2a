"""Writing files."""

from mtp_runtime.files import creating, replacing


def test_what_a_killed_writer_left_is_removed_but_not_what_a_live_one_holds(tmp_path):
    target = tmp_path / "out[1]"
    for name in (".out[1].partial-dead", ".other.partial-dead"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "half").write_text("x")
    with replacing(target) as first:
        first.write_text("first")
        with creating(target) as second:
            second.write_text("second")
    assert target.read_text() == "first"
    assert sorted(path.name for path in tmp_path.iterdir()) == [".other.partial-dead", "out[1]"]
