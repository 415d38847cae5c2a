"""Drives the decode loop directly."""

from mtp.loop import advance


def prefilled(decoding, prompt, chunk=512):
    """The first new token."""
    list(decoding.prefill(prompt, [*range(chunk, len(prompt), chunk), len(prompt)]))
    return decoding.tokens[-1]


def rounds(decoding, count, stops=()):
    decoding.allow(count, stops)
    while not decoding.done:
        yield advance([decoding])[0]
