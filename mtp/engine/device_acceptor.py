"""The accepting step for sampling and penalties on a back end's own device, where it takes one read."""

from collections.abc import Sequence

from mtp_kernels.ops import Array
from mtp_runtime.target import Target

from ..speculation import verifiers
from ..speculation.contracts import Draft, Verifier
from ..speculation.on_device import DeviceSampling
from ..speculation.sampling import Distribution, Sampler
from .acceptors import ArgmaxAcceptor, SamplingAcceptor, Scores, Verdict


def runs_on_device(verify: Verifier, temperature: float) -> bool:
    if not temperature:
        return verifiers.matches_when_greedy(verify)
    return verify in (verifiers.coupled, verifiers.rejection, verifiers.block)


class DeviceAcceptor:
    """Does what a built-in verifier does, with the same chance. It leaves a tree to the verifier itself."""

    reads_choices, reads_logits, reads_on_device = False, False, True

    def __init__(self, target: Target, sampler: Sampler, verify: Verifier) -> None:
        self._ops, self._sampler, self._verify = target.ops, sampler, verify
        self._device = DeviceSampling(target.ops, sampler)
        self._matching, self._on_host = ArgmaxAcceptor(target), SamplingAcceptor(target, sampler, verify)

    def __call__(self, scores: Scores, block: Array, drafts: Sequence[Draft]) -> Verdict:
        if any(draft.parent is not None for draft in drafts):
            return self._on_host(Scores(None, self._ops.read_floats(scores.on_device)), block, drafts)
        random, after = self._sampler.random, [draft.token for draft in drafts]
        if self._sampler.settings.temperature and not random.shared:
            if drafts:
                return self._walk(self._device.weights(scores.on_device, after), block[1:], drafts)
            if self._verify is verifiers.block:
                random.uniform()  # with which it accepts its empty block
        choices, _ = self._device.draw(scores.on_device, after)
        return self._matching(Scores(choices, None), block, drafts)

    def _walk(self, weights: Array, tokens: Array, drafts: Sequence[Draft]) -> Verdict:
        ops, random, steps = self._ops, self._sampler.random, self._device.steps
        offered = [self._device.weights_of(draft.distribution or Distribution.certain(draft.token)) for draft in drafts]
        walk = steps.block if self._verify is verifiers.block else steps.rejection
        outcome = ops.join([tokens, walk(weights, ops.join(offered), tokens, random.coming(len(drafts) + 1))])
        ops.start(outcome)

        def read() -> tuple[list[int], list[int]]:
            *drafted, accepted, last, used = ops.read_tokens(outcome)
            for _ in range(used):
                random.uniform()
            return drafted, [*(drafted[:accepted] if min(drafted) >= 0 else ()), last]

        return Verdict(read)
