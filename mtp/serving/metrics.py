"""What /metrics reports. A request's counts are added when it ends."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..model import Model
from .scheduler import Running, Scheduler


class Metrics:
    def __init__(self, model: Model, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"mtp_{name}", meaning, labels, registry=registry)

        self.errors = counter("errors", "Responses with an error status, and streams that ended in an error.", "status")
        self._sequences = counter("sequences", "Choices that left their slot.", "outcome")
        self._tokens = counter("tokens", "Tokens; the prompt's include the cached.", "kind")
        self._rounds = counter("rounds", "Verification rounds, counted for each sequence.")
        self._seconds = counter("decode_seconds", "Time in those rounds, counted for each sequence.")
        self._drafted = counter("drafts", "Rounds that verified the draft at this position.", "position")
        self._accepted = counter("accepted_drafts", "Rounds that accepted the drafts up to this position.", "position")
        buckets = [0.01 * 2**power for power in range(17)]
        self._first = Histogram("mtp_first_token_seconds", "From arrival.", buckets=buckets, registry=registry)
        gauges = {
            "running": ("Sequences that hold a slot.", lambda: len(scheduler.running)),
            "waiting": ("Sequences in the queue.", lambda: len(scheduler.waiting)),
            "prefix_cache_bytes": ("Memory held by snapshots.", lambda: scheduler.prefixes.bytes),
        }
        if stream := model.target.savings.stream:
            gauges |= {
                "expert_hits": ("Experts found in their slots so far.", lambda: stream.traffic().hits),
                "expert_misses": ("Experts read so far.", lambda: stream.traffic().misses),
                "expert_read_bytes": ("Their bytes.", lambda: stream.traffic().bytes),
            }
        for name, (meaning, read) in gauges.items():
            Gauge(f"mtp_{name}", meaning, registry=registry).set_function(read)

    def __call__(self, running: Running, outcome: str) -> None:
        generation, usage = running.reply.generation, running.usage
        acceptance = generation.acceptance
        self._sequences.labels(outcome).inc()
        for kind in ("prompt", "cached", "completion"):
            self._tokens.labels(kind).inc(getattr(usage, kind))
        self._rounds.inc(acceptance.rounds)
        self._seconds.inc(sum(finished.seconds for finished in generation.rounds))
        for position, counts in enumerate(zip(acceptance.drafted_at, acceptance.accepted_at, strict=True), 1):
            self._drafted.labels(position).inc(counts[0])
            self._accepted.labels(position).inc(counts[1])
        if running.job.first_token_s is not None:
            self._first.observe(running.job.first_token_s)
