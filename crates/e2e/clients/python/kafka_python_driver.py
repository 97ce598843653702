"""Drives kafka-python, both 2.0.2 and the current release."""

import json
import logging
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import kafka
from kafka.admin import NewPartitions, NewTopic
from kafka.errors import TopicAlreadyExistsError

from lines import Answer, Poller, Properties, Record, emit, serve

IS_OLD = kafka.__version__ == "2.0.2"
ASSIGNORS = {
    "range": ("range", "RangePartitionAssignor"),
    "cooperative-sticky": ("cooperative_sticky", "CooperativeStickyAssignor"),
}


def arguments(properties: Properties) -> dict[str, Any]:
    """Makes `max.poll.records=5` into `max_poll_records=5`."""

    def typed(name: str, text: str) -> Any:
        if name == "partition.assignment.strategy":
            module, assignor = ASSIGNORS[text]
            return [getattr(import_module(f"kafka.coordinator.assignors.{module}"), assignor)]
        try:
            return json.loads(text)
        except ValueError:
            return text

    return {name.replace(".", "_"): typed(name, text) for name, text in properties.items()}


class Producer:
    def __init__(self, properties: Properties) -> None:
        self.producer = kafka.KafkaProducer(**arguments(properties))

    def send(self, topic: str, *records: str) -> None:
        sent = [
            self.producer.send(topic, r.value, r.key, r.headers, r.partition, r.timestamp)
            for r in map(Record.parse, records)
        ]
        for delivery in sent:
            delivery.get()

    def close(self) -> None:
        self.producer.close()


class Listener(kafka.ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        self.name = name

    def on_partitions_assigned(self, assigned: Iterable[Any]) -> None:
        emit("assigned", self.name, *(each.partition for each in assigned))

    def on_partitions_revoked(self, revoked: Iterable[Any]) -> None:
        emit("revoked", self.name, *(each.partition for each in revoked))


class Consumer(Poller):
    def __init__(self, name: str, properties: Properties, topic: str, partition: int | None) -> None:
        self.consumer = kafka.KafkaConsumer(**arguments(properties))
        if not IS_OLD:
            # 3.0.13 can lose its assignment for good if a poll times out during a join, against Kafka too. So a
            # join is given no time limit, as when a program iterates over the consumer.
            join = self.consumer._coordinator.ensure_active_group
            self.consumer._coordinator.ensure_active_group = lambda timeout_ms=None: join()
        if partition is None:
            self.consumer.subscribe([topic], listener=Listener(name))
        else:
            self.consumer.assign([kafka.TopicPartition(topic, partition)])
        super().__init__(name)

    def poll(self) -> None:
        records = [record for batch in self.consumer.poll(200).values() for record in batch]
        if records:
            emit("polled", self.name, len(records))
        for r in records:
            emit("record", self.name, r.offset, Record(r.partition, r.timestamp, r.key, r.value, r.headers))

    def commit(self) -> None:
        self.consumer.commit()

    def topics(self) -> Answer:
        return list(self.consumer.topics())

    def close(self) -> None:
        self.open = False
        self.consumer.close()


class Admin:
    def __init__(self, properties: Properties) -> None:
        self.admin = kafka.KafkaAdminClient(**arguments(properties))

    def create_topic(self, topic: str, partitions: str) -> Answer:
        try:
            self.admin.create_topics([NewTopic(topic, int(partitions), 1)])
        except TopicAlreadyExistsError:
            return ["exists"]
        return ["created"]

    def add_partitions(self, topic: str, total: str) -> None:
        self.admin.create_partitions({topic: NewPartitions(int(total))})

    def delete_topic(self, topic: str) -> None:
        self.admin.delete_topics([topic])

    def topics(self) -> Answer:
        return list(self.admin.list_topics())

    def groups(self) -> Answer:
        if IS_OLD:
            return [group for group, _ in self.admin.list_consumer_groups()]
        return [group["group_id"] for group in self.admin.list_groups()]

    def offsets(self, group: str) -> Answer:
        found = (
            self.admin.list_consumer_group_offsets(group)
            if IS_OLD
            else self.admin.list_group_offsets(group)[group]
        )
        return [f"{each.partition}:{committed.offset}" for each, committed in found.items()]

    def close(self) -> None:
        self.admin.close()


logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
serve(Producer, Consumer, Admin)
