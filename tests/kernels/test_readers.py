"""The threads that read experts, compiled and not, against the file's own bytes."""

import errno
import os

import numpy as np
import pytest

from mtp_kernels import _native
from mtp_kernels.readers import TOO_SHORT, Read, ReferenceReaders

SIZE = 300_000
either = pytest.mark.parametrize("kind", [_native.Readers, ReferenceReaders])


@pytest.fixture
def file(tmp_path):
    content = np.random.default_rng(0).integers(256, size=SIZE, dtype=np.uint8)
    content.tofile(tmp_path / "file")
    with (tmp_path / "file").open("rb") as opened:
        yield opened.fileno(), content


@either
def test_the_last_of_a_chain_of_readings_is_what_stays(file, kind):
    (descriptor, content), chance, readers = file, np.random.default_rng(1), kind(8, 30_000)
    for _ in range(30):
        buffer, chain = np.zeros(100_000, np.uint8), []
        for starts in chance.integers(SIZE - 25_000, size=(5, 4)).tolist():
            reads = [Read(descriptor, start, 25_000, 25_000 * at, 25_000) for at, start in enumerate(starts)]
            chain.append(readers.start(buffer, reads, chain, int(chance.integers(3))))
        chain[-1].wait()
        assert all(reading.done() and reading.failure() is None for reading in chain)
        assert np.array_equal(buffer, np.concatenate([content[start : start + 25_000] for start in starts]))


@either
def test_a_failure_names_its_file_and_its_cause(file, tmp_path, kind):
    descriptor, folder, buffer = file[0], os.open(tmp_path, os.O_RDONLY), np.zeros(200, np.uint8)
    outcomes = {
        Read(descriptor, SIZE - 10, 10, 100, 100): None,
        Read(descriptor, SIZE - 10, 11, 100, 100): (descriptor, TOO_SHORT),
        Read(folder, 0, 10, 100, 100): (folder, errno.EISDIR),
    }
    for read, outcome in outcomes.items():
        (reading := kind(2, 1).start(buffer, [read, Read(descriptor, 0, 100, 0, 100)], [], 0)).wait()
        assert reading.failure() == outcome
    os.close(folder)


@pytest.mark.parametrize("read", [(0, 10, 95, 10), (0, 11, 0, 10), (-1, 1, 0, 1), (0, 1, -1, 1), (0, 1, 2**62, 2**62)])
def test_a_read_that_does_not_fit_is_refused(file, read):
    with pytest.raises(ValueError, match="does not fit"):
        _native.Readers(1, 1).start(np.zeros(100, np.uint8), [Read(file[0], *read)], [], 0)


def test_a_guess_waits_for_room_until_it_is_hurried_or_dropped(file):
    (descriptor, content), readers, buffer = file, _native.Readers(2, 0), np.zeros(300, np.uint8)  # never any room
    wrong, right, urgent = (
        readers.start(buffer, [Read(descriptor, at, 100, at, 100)], [], turn)
        for at, turn in ((0, 1), (100, 2), (200, 0))
    )
    urgent.wait()
    waiting = [reading.done() for reading in (wrong, right)]
    readers.hurry(right)
    right.wait()
    assert (waiting, readers.drop(wrong), readers.drop(right), wrong.done()) == ([False, False], 100, 0, True)
    assert not buffer[:100].any() and np.array_equal(buffer[100:], content[100:300])
