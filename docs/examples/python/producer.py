"""Writes each line of standard input to one partition, once and in order.

Every request carries a sequence, so the broker knows a retry from a new record. To spread records over
partitions by key, set `key` and leave out `partition` and `sequence`; a retry may then duplicate.
"""

import argparse
import sys
from functools import partial

import grpc
from anabranch.v1.batch_pb2 import InitProducerRequest
from anabranch.v1.batch_pb2_grpc import BatchServiceStub
from anabranch.v1.record_pb2 import NewRecord, ProduceRequest, ProducerSequence
from anabranch.v1.record_pb2_grpc import RecordServiceStub

from retry import retry

TIMEOUT_SECONDS = 30


def produce(channel: grpc.Channel, topic: str, partition: int) -> None:
    batches, records = BatchServiceStub(channel), RecordServiceStub(channel)
    producer = retry(partial(batches.InitProducer, InitProducerRequest(), timeout=TIMEOUT_SECONDS))

    for written, line in enumerate(sys.stdin.buffer):
        request = ProduceRequest(
            topic=topic,
            partition=partition,
            # For throughput, send many records in a request, and count them all in `written`.
            records=[NewRecord(value=line.rstrip(b"\r\n"))],
            sequence=ProducerSequence(
                producer_id=producer.producer_id,
                producer_epoch=producer.producer_epoch,
                first_sequence=written % 2**31,
            ),
        )
        response = retry(partial(records.Produce, request, timeout=TIMEOUT_SECONDS))
        print(f"stored at offset {response.positions[0].offset}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="localhost:9092")
    parser.add_argument("--topic", default="orders")
    parser.add_argument("--partition", type=int, default=0)
    args = parser.parse_args()

    with grpc.insecure_channel(args.broker) as channel:
        try:
            produce(channel, args.topic, args.partition)
        except grpc.RpcError as error:
            sys.exit(f"error: {error.details()}")


if __name__ == "__main__":
    main()
