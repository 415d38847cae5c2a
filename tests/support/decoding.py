"""Drives the decode loop directly."""

from mtp.engine.round import play_round


def prefilled(decoding, prompt, chunk=512):
    """The first new token."""
    list(decoding.prefill(prompt, [*range(chunk, len(prompt), chunk), len(prompt)]))
    return decoding.tokens[-1]


def rounds(decoding, count, stops=()):
    decoding.allow(count, stops)
    while not decoding.done:
        (finished,) = play_round([decoding])
        if decoding.failure:
            raise decoding.failure
        yield finished
