"""A researcher's program, written against commit cc7027d. `program.txt` is what it printed there. Change neither."""

import inspect
import tempfile
import warnings

import numpy as np

import mtp
import mtp_experiments as bench
from mtp.verifiers import coupled


class Echo(mtp.Drafter):
    layers = (1,)

    def __init__(self, model):
        super().__init__(model)
        self.rows = 0

    def observe(self, context):
        self.rows += len(context.hidden(1))
        assert self.rows == len(context.tokens) - 1 and context.hidden().dtype == np.float32

    def propose(self, context, count):
        return [mtp.Draft(token, 0.5) for token in context.tokens[-count:]]


class Counts(mtp.Drafter):
    """Its methods have names that a base class might come to want."""

    def save(self):
        raise AssertionError

    restore = state = save

    def propose(self, context, count):
        logits, drafts = np.log(np.bincount(context.tokens, minlength=context.vocabulary) + 0.01), []
        while len(drafts) < count:
            drafts.append(context.sample(logits, [draft.token for draft in drafts]))
            yield drafts[-1]


class Alternate(mtp.DepthPolicy):
    reads_confidence = True
    resting = False

    def depth(self, confidences):
        return 0 if self.resting else self.most

    def observe(self, finished):
        assert isinstance(finished, mtp.Round) and len(finished.confidences) == len(finished.drafts)
        self.resting = not self.resting


def lenient(drafts, target, random):
    assert isinstance(target(0), mtp.Distribution)
    kept = [draft.token for draft in drafts[:1] if target(0).probability(draft.token) > 0.05]
    return [*kept, random.draw(target(len(kept)), len(kept))]


def wrapped(drafts, target, random):
    return coupled(drafts, target, random)


def show(label, result):
    print(label, result.token_ids, result.round_drafts, result.round_accepted)
    print(" ", repr(result.text), result.stop_reason, result.block_size, result.policy, result.seed)


warnings.simplefilter("ignore", mtp.MtpWarning)
model = mtp.load("demo", backend="cpu", dtype="fp32", threads=1, kv_type="auto", expert_cache=None, cheap_drafts=False)
print(model.backend, model.dtype, model.has_head, model.logits([1, 2, 3]).argmax(-1))
print({name: each.default for name, each in sorted(inspect.signature(mtp.load).parameters.items())})
sampled = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 3}
cases = {
    "plain": {"block_size": 1},
    "head": {},
    "lookup": {"drafter": "lookup", "block_size": 4},
    "both": {"drafter": "head+lookup", "min_confidence": 0.5, "prefill_chunk": 3},
    "draft model": {"draft_model": model, "raw": True, "ignore_eos": True},
    "penalties": {"repetition_penalty": 1.3, "presence_penalty": 0.5},
    **{name: sampled | {"verifier": name} for name in ("coupled", "rejection", "block")},
    "own drafter": {"drafter": Echo},
    "own sampling": sampled | {"drafter": Counts},
    "own policy": {"policy": Alternate},
    "own verifier": sampled | {"verifier": lenient},
    "wrapped verifier": sampled | {"verifier": wrapped},
}
for label, options in cases.items():
    show(label, mtp.generate(model, "Explain: sockets", max_tokens=14, **options))
chat = [{"role": "user", "content": "Explain: sets"}]
for result in mtp.generate(model, [chat, [5, 6, 7]], batch_size=2, max_tokens=8, thinking=False):
    show("batch", result)
print(list(mtp.stream(model, "Explain: lists", max_tokens=6, block_size="auto")))
print(sorted(vars(result)))
for bad in ({"top_p": 2}, {"block_size": 17}, {"max_tokens": 0}, {"drafter": "none"}, {"colour": 1}):
    try:
        mtp.generate(model, "a", **bad)
    except (mtp.MtpError, TypeError) as error:
        print(type(error).__name__)

with tempfile.TemporaryDirectory() as out:
    settings = {"sample": 2, "max_tokens": 10, "dtype": "float32", "backend": "cpu", "threads": 1, "record": 3}
    bench.run_sweep(block_size=[2, 3], drafter=["head", Echo], out=out, **settings)
    trials = bench.read_trials(out)
    print(bench.summarize(trials)[["arm", "block_size", "drafted", "accepted", "identical"]].to_csv())
    print(bench.replay(trials, 4, 0.5)[["family", "rounds", "accepted", "exact"]].to_csv())
    print(bench.compare(trials, trials)[["first", "second", "pairs"]].to_csv())
    print(len(bench.cost_model(trials)), type(bench.plot_acceptance(trials, "conditional")).__name__)
