"""One emulated Cloud Tasks queue: holds each task until it is due, sends it, and retries it."""

import heapq
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from google.cloud.tasks_v2 import HttpMethod

from onceward.emulators.front import Front

_NAME_SECONDS = 3600  # Google keeps a finished task's name for "up to" a day


def seconds(duration: Any) -> float:
    """Of a protobuf Duration or Timestamp."""
    return float(duration.seconds + duration.nanos / 1e9)


def backoff(config: Any, retries: int) -> float:
    """Doubles, then grows by equal steps, then stays. Unset fields take Google's defaults."""
    doublings = config.max_doublings or 16
    factor: int = 2 ** min(retries, doublings) * max(1, retries - doublings + 1)
    return min((seconds(config.min_backoff) or 0.1) * factor, seconds(config.max_backoff) or 3600)


@dataclass(order=True)
class _QueuedTask:
    due: float
    task: Any = field(compare=False)
    named: bool = field(compare=False)
    first_sent: float = 0
    executions: int = 0
    last_status: int | None = None


class Dispatcher:
    def __init__(self, queue: Any, front: Front) -> None:
        self.queue = queue
        self._front = front
        self._changed = threading.Condition()
        self._held: dict[str, _QueuedTask] = {}
        self._timers: list[_QueuedTask] = []
        self._taken_until: dict[str, float] = {}
        self._senders = ThreadPoolExecutor(queue.rate_limits.max_concurrent_dispatches or 1000)
        threading.Thread(target=self._keep_time, daemon=True).start()

    def add(self, task: Any, *, named: bool) -> bool:
        """False if the name is taken."""
        with self._changed:
            if task.name in self._held or self._taken_until.get(task.name, 0) > time.time():
                return False
            queued = self._held[task.name] = _QueuedTask(seconds(task.schedule_time), task, named)
            self._schedule(queued)
            return True

    def remove(self, name: str) -> bool:
        with self._changed:
            queued = self._held.pop(name, None)
            if queued is not None and queued.named:
                self._taken_until[name] = time.time() + _NAME_SECONDS
            return queued is not None

    def tasks(self) -> dict[str, Any]:
        with self._changed:
            return {name: queued.task for name, queued in self._held.items()}

    def _schedule(self, queued: _QueuedTask) -> None:
        if queued.due <= time.time():
            self._senders.submit(self._send, queued)
        else:
            heapq.heappush(self._timers, queued)
            self._changed.notify()

    def _keep_time(self) -> None:
        with self._changed:
            while True:
                wait = self._timers[0].due - time.time() if self._timers else None
                if wait is None or wait > 0:
                    self._changed.wait(wait)
                else:
                    self._senders.submit(self._send, heapq.heappop(self._timers))

    def _send(self, queued: _QueuedTask) -> None:
        task, http = queued.task, queued.task.http_request
        if self._held.get(task.name) is not queued:
            return  # deleted while it waited
        facts = {
            "QueueName": self.queue.name.rpartition("/")[2],
            "TaskName": task.name.rpartition("/")[2],
            "TaskETA": queued.due,
            "TaskRetryCount": task.dispatch_count,
            "TaskExecutionCount": queued.executions,
            "TaskPreviousResponse": queued.last_status,
        }
        headers = {f"X-CloudTasks-{name}": str(fact) for name, fact in facts.items() if fact is not None}
        headers = {**http.headers, **headers, "User-Agent": "Google-Cloud-Tasks"}
        queued.first_sent = queued.first_sent or time.time()
        task.dispatch_count += 1
        method = HttpMethod(http.http_method or HttpMethod.POST).name
        status = self._front.send(
            method, http.url, headers, http.body, seconds(task.dispatch_deadline) or 600
        )
        if (status is not None and 200 <= status < 300) or self._exhausted(queued):
            self.remove(task.name)
            return
        queued.last_status = status
        queued.executions += status is not None and status < 500
        queued.due = time.time() + backoff(self.queue.retry_config, task.dispatch_count - 1)
        task.schedule_time.FromNanoseconds(int(queued.due * 1e9))
        with self._changed:
            self._schedule(queued)

    def _exhausted(self, queued: _QueuedTask) -> bool:
        config = self.queue.retry_config
        out_of_attempts: bool = 0 < (config.max_attempts or 100) <= queued.task.dispatch_count
        return out_of_attempts and time.time() - queued.first_sent >= seconds(config.max_retry_duration)
