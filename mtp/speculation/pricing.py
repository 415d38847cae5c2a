"""The policy `priced`, which is `auto` with a price for each draft's own experts."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from mtp_kernels.weights import Floats
from mtp_runtime.footprint import routed_share

from .contracts import ExpertView, Round
from .forecast import Forecast
from .policies import Auto, AutoByBatch
from .round_costs import TimedPolicy

_MEMORY = 0.98  # of the fading totals


class Priced(AutoByBatch):
    """Verifies a draft only if its chance pays for its row and for the experts that it is expected to add.

    The clock tells what a draft usually costs at each depth. This adds or takes away what the draft's forecast experts
    differ from the usual: their share of a plain step's bytes, and for those not in slots, the measured wait for one.
    In a batch the other sequences' rows decide that, so only the usual is charged.
    """

    reads_routing = True

    def __init__(self, most: int, kind: Callable[[int, int], TimedPolicy] = Auto, /) -> None:
        super().__init__(most, kind)
        self._view: ExpertView
        self._forecast: Forecast | None = None
        self._share = 0.0  # of a plain step's bytes, in one expert
        self._steps, self._waited, self._missed = 1.0, 0.0, 1.0  # fading totals: plain steps, those of waiting, experts
        self._unread: Floats | None = None  # for each expert, the chance that no row so far goes to it
        # As `_added` gives them, and not as prices, since what a read costs is learnt meanwhile.
        self._usual: dict[int, Floats] = {}  # of the drafts that were verified, by their number
        self._firsts: deque[Floats] = deque(maxlen=16)  # of first drafts, verified or not
        self._alone = True

    def see(self, experts: ExpertView) -> None:
        committed, model = experts.committed, experts.model
        if self._forecast is None:
            _, layers, top_k = committed.experts.shape
            self._forecast = Forecast(layers, model.shape.experts, top_k)
            self._share = routed_share(model.checkpoint) / (layers * top_k)
        self._forecast.learn(experts.tokens[-len(committed) - 1 : -1], committed)
        self._view, self._unread = experts, None

    def _added(self, token: int) -> Floats:
        """The experts that one more row is expected to add, and how many of those are in no slot."""
        assert self._forecast
        if self._unread is None:
            self._unread = 1 - self._forecast.chances(self._view.tokens[-1])
        added, cached = self._unread * self._forecast.chances(token), self._view.cached
        self._unread -= added
        return np.array([added.sum(), 0 if cached is None else added[~cached.ravel()].sum()], np.float32)

    def depth(self, confidences: Sequence[float]) -> int:
        self._learner.surcharge = 0
        if not (self._alone and (made := len(confidences))):
            return super().depth(confidences)
        # The plain steps that an expert takes, and that waiting for one does.
        prices = np.array([self._share * max(0, 1 - self._waited / self._steps), self._waited / max(self._missed, 1)])
        added = self._added(self._view.drafts[-1])
        usual = self._usual.setdefault(made, added)
        self._learner.surcharge = float((added - usual) @ prices)
        if made == 1:  # drafting goes on while the cheap ones pay, even if the usual one does not
            self._firsts.append(added)
            self._learner.surcharges = ((np.array(self._firsts) - usual) @ prices).tolist()
        wanted = super().depth(confidences)
        self._usual[made] = usual + 0.05 * (wanted >= made) * (added - usual)
        return wanted

    def observe(self, finished: Round) -> None:
        super().observe(finished)
        self._alone = finished.batch_size == 1
        if self._alone and finished.wait_s and finished.routing and self._forecast and self._view.cached is not None:
            steps = self._learner.costs.steps(finished)
            read = np.unique(self._forecast.numbered(finished.routing))
            self._steps = _MEMORY * self._steps + steps
            self._waited = _MEMORY * self._waited + steps * finished.wait_s / finished.seconds
            self._missed = _MEMORY * self._missed + np.count_nonzero(~self._view.cached.ravel()[read])
