"""What `/metrics` tells Prometheus."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from driftwise.deploy.serve.admission import Admission
from driftwise.deploy.serve.batcher import Batcher


class ServerMetrics(Collector):
    """Reads the values anew at each scrape, so a dropped stream leaves no series behind."""

    def __init__(self, batcher: Batcher, admission: Admission) -> None:
        self._batcher, self._admission = batcher, admission
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        service = self._batcher.service
        records = service.records.copy()
        yield GaugeMetricFamily("driftwise_streams", "Streams that have a state.", len(records))
        yield GaugeMetricFamily("driftwise_queue", "Requests that await their reply.", len(self._admission.places))
        yield CounterMetricFamily("driftwise_batches", "Calls of the adapter.", self._batcher.passes)
        yield CounterMetricFamily("driftwise_batch_images", "Images in those calls.", self._batcher.images)
        yield CounterMetricFamily("driftwise_failed_saves", "States that could not be written.", service.saver.failures)
        yield CounterMetricFamily("driftwise_damaged_files", "States that were damaged.", service.folder.damaged_files)
        gauges: dict[str, GaugeMetricFamily] = {}
        for name, record in records.items():
            for field, value in {"images": record.images, **record.health}.items():
                if value is None:
                    continue
                if field not in gauges:
                    gauges[field] = GaugeMetricFamily(f"driftwise_stream_{field}", f"A stream's {field}.")
                labels, number = ({field: value}, 1) if isinstance(value, str) else ({}, value)
                gauges[field].add_sample(gauges[field].name, {"stream": name, **labels}, number)
        yield from gauges.values()


class RequestMetrics:
    """Middleware that counts and times requests. They are labelled by route, so a client cannot add series."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._count = Counter("driftwise_requests", "Replies.", ["route", "code"], registry=registry)
        self._seconds = Histogram("driftwise_request_seconds", "Time to the reply.", ["route"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "name", "unknown")
            self._count.labels(route, status).inc()
            self._seconds.labels(route).observe(time.perf_counter() - began)
