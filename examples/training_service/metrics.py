"""The trainer's figures and the pipeline's stats, as a collector for Prometheus's client library."""

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge


class Collector:
    def __init__(self, trainer):
        self._trainer = trainer

    def collect(self):
        trainer, stats = self._trainer, self._trainer.run.stats()
        yield family(Counter("trainer_rollouts", "By outcome", labels=["outcome"]), trainer.outcomes)
        yield Gauge("trainer_rollouts_waiting", "Accepted, with no outcome yet", len(trainer.waiting()))
        yield Gauge("trainer_policy_version", "Steps so far", trainer.version)
        yield Gauge("trainer_reward", "The last step's mean", trainer.reward)
        for name in "errors", "retries", "replaced_workers":
            yield Counter(f"headrace_{name}", f"Stats.{name}", getattr(stats, name))
        for name in "items", "busy_seconds", "starved_seconds", "blocked_seconds", "depth":
            kind = Gauge if name == "depth" else Counter
            values = {stage.name: getattr(stage, name) for stage in stats.stages}
            yield family(kind(f"headrace_stage_{name}", f"Each stage's {name}", labels=["stage"]), values)


def family(metric, values):
    for label, value in values.items():
        metric.add_metric([label], value)
    return metric
