"""Prints a topic's records as a member of a group, until SIGINT or SIGTERM.

A record is acknowledged after it is handled, so none is skipped. After a failure some may come twice.
"""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from queue import SimpleQueue

import grpc
from anabranch.v1.group_pb2 import Subscription
from anabranch.v1.record_pb2 import START_FROM_EARLIEST, ConsumeRequest, Record
from anabranch.v1.record_pb2_grpc import RecordServiceStub

from retry import retry


def handle(record: Record) -> None:
    print(record.partition, record.offset, record.value.decode(errors="replace"), sep="\t", flush=True)


class Member:
    def __init__(self, channel: grpc.Channel, start: ConsumeRequest.Start) -> None:
        self._stub = RecordServiceStub(channel)
        self._start = start
        # Keeps `stop` from coming between a record and its ack.
        self._lock = threading.Lock()
        self._stopping = False
        # The present call's acks. None closes our side of the stream.
        self._acks: SimpleQueue[ConsumeRequest.Ack | None] = SimpleQueue()

    def consume(self) -> None:
        """Makes one call, which lasts until `stop` or an error."""
        with self._lock:
            if self._stopping:
                return
            acks = self._acks = SimpleQueue()

        def requests() -> Iterator[ConsumeRequest]:
            yield ConsumeRequest(start=self._start)
            while (ack := acks.get()) is not None:
                yield ConsumeRequest(ack=ack)

        try:
            for response in self._stub.Consume(requests()):
                for record in response.records:
                    self._take(record)
        finally:
            acks.put(None)

    def stop(self) -> None:
        """Has the broker commit our acks, leave the group and end the call."""
        with self._lock:
            self._stopping = True
            self._acks.put(None)

    def _take(self, record: Record) -> None:
        with self._lock:
            if self._stopping:
                return
            handle(record)
            ack = ConsumeRequest.Ack(topic=record.topic, partition=record.partition, offset=record.offset)
            self._acks.put(ack)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="localhost:9092")
    parser.add_argument("--topic", default="orders")
    parser.add_argument("--group", default="billing")
    args = parser.parse_args()

    start = ConsumeRequest.Start(
        group=args.group, subscription=Subscription(topics=[args.topic]), start_from=START_FROM_EARLIEST
    )
    with grpc.insecure_channel(args.broker) as channel:
        member = Member(channel, start)
        for number in (signal.SIGINT, signal.SIGTERM):
            # A handler interrupts the main thread, which may hold the lock.
            signal.signal(number, lambda *_: threading.Thread(target=member.stop).start())
        try:
            retry(member.consume)
        except grpc.RpcError as error:
            sys.exit(f"error: {error.details()}")


if __name__ == "__main__":
    main()
