"""What a sequence shows a policy that reads routing."""

from collections.abc import Sequence

from mtp_kernels.errors import MtpError
from mtp_runtime.routing import Routing

from ..model import Model
from ..speculation.contracts import ExpertView


class ExpertViews:
    def __init__(self, model: Model) -> None:
        if not (config := model.checkpoint.config).moe:
            raise MtpError(f"{model.checkpoint.path} is a dense model, so it routes nothing; drop this --policy")
        self._model, self._layers = model, [n for n in range(len(config.recurrent)) if config.has_experts(n)]
        self._committed: list[Routing] = []

    def commit(self, routing: Routing) -> None:
        self._committed.append(routing)

    def take(self, tokens: Sequence[int]) -> ExpertView:
        """The view for the round that follows those tokens."""
        stream, committed, self._committed = self._model.target.savings.stream, self._committed, []
        cached = stream.held()[self._layers] if stream else None
        return ExpertView(self._model, tokens, Routing.joined(committed), cached)
