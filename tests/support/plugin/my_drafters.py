"""A researcher's package. It uses the public API alone."""

import os
import signal

import numpy as np

import mtp


class Nearest(mtp.Drafter):
    """Copies what followed the most similar earlier state of layer 1."""

    layers = (1,)

    def __init__(self, model):
        super().__init__(model)
        self.states = []
        print("chatter")

    def observe(self, context):
        self.states += list(context.hidden(1))
        assert len(self.states) == len(context.tokens) - 1

    def propose(self, context, count):
        place = int((np.array(self.states[:-1]) @ self.states[-1]).argmax())
        return context.tokens[place + 2 :][:count]


class Broken(mtp.Drafter):
    def propose(self, context, count):
        return [1 // 0]


class Crash(mtp.Drafter):
    def propose(self, context, count):
        os.kill(os.getpid(), signal.SIGKILL)


class Alternate(mtp.DepthPolicy):
    resting = False

    def depth(self, confidences):
        return 0 if self.resting else self.most

    def observe(self, finished):
        self.resting = not self.resting


def first_only(drafts, target, random):
    token = random.draw(target(0), 0)
    return [token, random.draw(target(1), 1)] if drafts and drafts[0].token == token else [token]
