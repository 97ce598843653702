"""The line protocol of ../README.md, for the drivers that are written in Python."""

import os
import queue
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

Properties = dict[str, str]
Answer = Iterable[object] | None

_output = threading.Lock()


def emit(*fields: object) -> None:
    line = "\t".join(" ".join(str(field).split()) for field in fields)
    with _output:
        print(line, flush=True)


class Record(NamedTuple):
    partition: int | None
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]

    @staticmethod
    def parse(text: str) -> "Record":
        partition, timestamp, *rest = text.split(",")
        key, value, *headers = (None if item == "-" else bytes.fromhex(item) for item in rest)
        pairs = [
            ((name or b"").decode(), data) for name, data in zip(headers[::2], headers[1::2], strict=True)
        ]
        return Record(None if partition == "-" else int(partition), int(timestamp), key, value, pairs)

    def __str__(self) -> str:
        items = [
            self.key,
            self.value,
            *(item for name, data in self.headers for item in (name.encode(), data)),
        ]
        return f"{self.partition},{self.timestamp}," + ",".join("-" if i is None else i.hex() for i in items)


class Poller(ABC):
    """Polls a consumer on a thread of its own. Consumers are not thread-safe, so commands run there too."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.open = True
        self._calls: queue.Queue[tuple[Callable[[], Answer], Future[Answer]]] = queue.Queue(1)
        threading.Thread(target=self._run, daemon=True).start()

    @abstractmethod
    def poll(self) -> None: ...

    def call(self, action: Callable[[], Answer]) -> Answer:
        outcome: Future[Answer] = Future()
        self._calls.put((action, outcome))
        return outcome.result()

    def _run(self) -> None:
        while self.open:
            try:
                self.poll()
            except Exception as error:
                traceback.print_exc()
                emit("failed", self.name, repr(error))
            if not self._calls.empty():
                action, outcome = self._calls.get()
                try:
                    outcome.set_result(action())
                except Exception as error:
                    outcome.set_exception(error)


def serve(
    producer: Callable[[Properties], object],
    consumer: Callable[[str, Properties, str, int | None], object],
    admin: Callable[[Properties], object],
    on_exit: Callable[[], None] = lambda: None,
    share: Callable[[Properties, str], object] | None = None,
) -> None:
    """Makes clients with these functions. Any other command calls the client's method of that name."""
    clients: dict[str, object] = {}

    def properties(pairs: list[str]) -> Properties:
        return dict(pair.split("=", 1) for pair in pairs)

    def carry_out(verb: str, name: str, *arguments: str) -> Answer:
        match verb, arguments:
            case "producer", [*pairs]:
                clients[name] = producer(properties(pairs))
            case "admin", [*pairs]:
                clients[name] = admin(properties(pairs))
            case "subscribe", [topic, *pairs]:
                clients[name] = consumer(name, properties(pairs), topic, None)
            case "assign", [topic, partition, *pairs]:
                clients[name] = consumer(name, properties(pairs), topic, int(partition))
            case "share", [topic, *pairs] if share:
                clients[name] = share(properties(pairs), topic)
            case _:
                client = clients[name]
                method: Callable[..., Answer] = getattr(client, verb.replace("-", "_"))
                return client.call(method) if isinstance(client, Poller) else method(*arguments)
        return None

    for line in sys.stdin:
        try:
            emit("ok", *(carry_out(*line.rstrip("\n").split("\t")) or []))
        except Exception as error:
            traceback.print_exc()
            emit("error", repr(error))
    on_exit()
    # A client that is still open would hold up an ordinary exit.
    os._exit(0)
