"""Works through a queue as a member of a share group, until SIGINT or SIGTERM.

It prints the square of each record's number. A record is accepted after it is handled, so none is skipped.
"""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from queue import SimpleQueue

import grpc
from anabranch.v1.queue_pb2 import (
    ACKNOWLEDGE_TYPE_ACCEPT,
    ACKNOWLEDGE_TYPE_REJECT,
    ACKNOWLEDGE_TYPE_RELEASE,
    ReceiveRequest,
    ReceiveResponse,
)
from anabranch.v1.queue_pb2_grpc import QueueServiceStub
from anabranch.v1.record_pb2 import Record

from retry import retry


def handle(record: Record) -> None:
    print(record.partition, record.offset, int(record.value) ** 2, sep="\t", flush=True)


def attempt(delivery: ReceiveResponse.Delivery) -> ReceiveRequest.Acknowledge:
    try:
        handle(delivery.record)
        outcome = ACKNOWLEDGE_TYPE_ACCEPT
    except ValueError as error:
        # Another try cannot help. It goes to the group's dead-letter topic, if there is one.
        print(f"rejected: {error}", file=sys.stderr)
        outcome = ACKNOWLEDGE_TYPE_REJECT
    except OSError as error:
        # It comes again, to any member, up to the group's share.delivery.count.limit.
        print(f"attempt {delivery.delivery_count} failed: {error}", file=sys.stderr)
        outcome = ACKNOWLEDGE_TYPE_RELEASE
    return ReceiveRequest.Acknowledge(delivery_id=delivery.id, type=outcome)


class Worker:
    def __init__(self, channel: grpc.Channel, start: ReceiveRequest.Start) -> None:
        self._stub = QueueServiceStub(channel)
        self._start = start
        # Keeps `stop` from coming between a record and its acknowledgement.
        self._lock = threading.Lock()
        self._stopping = False
        # The present call's acknowledgements. None closes our side of the stream.
        self._outbox: SimpleQueue[ReceiveRequest.Acknowledge | None] = SimpleQueue()

    def receive(self) -> None:
        """Makes one call, which lasts until `stop` or an error."""
        with self._lock:
            if self._stopping:
                return
            outbox = self._outbox = SimpleQueue()

        def requests() -> Iterator[ReceiveRequest]:
            yield ReceiveRequest(start=self._start)
            while (acknowledge := outbox.get()) is not None:
                yield ReceiveRequest(acknowledge=acknowledge)

        try:
            for response in self._stub.Receive(requests()):
                for confirmation in response.confirmations:
                    if confirmation.HasField("error"):
                        print(f"a record may come again: {confirmation.error.message}", file=sys.stderr)
                for delivery in response.deliveries:
                    with self._lock:
                        if not self._stopping:
                            outbox.put(attempt(delivery))
        finally:
            outbox.put(None)

    def stop(self) -> None:
        """Has the broker confirm our acknowledgements, release our other records and end the call."""
        with self._lock:
            self._stopping = True
            self._outbox.put(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="localhost:9092")
    parser.add_argument("--topic", default="orders")
    parser.add_argument("--group", default="workers")
    args = parser.parse_args()

    with grpc.insecure_channel(args.broker) as channel:
        worker = Worker(channel, ReceiveRequest.Start(group=args.group, topics=[args.topic]))
        for number in (signal.SIGINT, signal.SIGTERM):
            # A handler interrupts the main thread, which may hold the lock.
            signal.signal(number, lambda *_: threading.Thread(target=worker.stop).start())
        try:
            retry(worker.receive)
        except grpc.RpcError as error:
            sys.exit(f"error: {error.details()}")


if __name__ == "__main__":
    main()
