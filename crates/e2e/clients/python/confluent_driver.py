"""Drives librdkafka, through confluent-kafka."""

from collections.abc import Callable
from typing import Any, cast

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewPartitions, NewTopic

from lines import Answer, Poller, Properties, Record, emit, serve

consumers: dict[str, "Consumer"] = {}


def record_of(message: kafka.Message) -> Record:
    if error := message.error():
        raise kafka.KafkaException(error)
    headers = cast(Any, message.headers() or [])
    return Record(message.partition(), message.timestamp()[1], message.key(), message.value(), headers)


class Producer:
    def __init__(self, properties: Properties) -> None:
        self.producer = kafka.Producer(properties)
        if "transactional.id" in properties:
            self.producer.init_transactions()

    def send(self, topic: str, *records: str) -> None:
        errors: list[kafka.KafkaError | None] = []
        for record in map(Record.parse, records):
            self.producer.produce(
                topic,
                record.value,
                record.key,
                -1 if record.partition is None else record.partition,
                on_delivery=lambda error, _: errors.append(error),
                timestamp=record.timestamp,
                headers=list(record.headers),
            )
        self.producer.flush()
        for error in filter(None, errors):
            raise kafka.KafkaException(error)

    def begin(self) -> None:
        self.producer.begin_transaction()

    def add_offsets(self, name: str) -> None:
        consumer = consumers[name].consumer

        def add() -> None:
            positions = consumer.position(consumer.assignment())
            self.producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())

        consumers[name].call(add)

    def commit(self) -> None:
        self.producer.commit_transaction()

    def abort(self) -> None:
        self.producer.abort_transaction()

    def close(self) -> None:
        self.producer.close()


class Consumer(Poller):
    def __init__(self, name: str, properties: Properties, topic: str, partition: int | None) -> None:
        def report(event: str) -> Callable[[object, list[kafka.TopicPartition]], None]:
            return lambda _, partitions: emit(event, name, *(each.partition for each in partitions))

        # It wants a group's name even if it is to have nothing to do with one.
        alone = {} if "group.id" in properties else {"group.id": "unused", "enable.auto.commit": "false"}
        self.consumer = kafka.Consumer(properties | alone)
        if partition is None:
            self.consumer.subscribe([topic], on_assign=report("assigned"), on_revoke=report("revoked"))
        else:
            self.consumer.assign([kafka.TopicPartition(topic, partition)])
        consumers[name] = self
        super().__init__(name)

    def poll(self) -> None:
        if (message := self.consumer.poll(0.2)) is None:
            return
        emit("record", self.name, message.offset(), record_of(message))

    def commit(self) -> None:
        self.consumer.commit(asynchronous=False)

    def close(self) -> None:
        self.open = False
        self.consumer.close()


class ShareMember:
    def __init__(self, properties: Properties, topic: str) -> None:
        self.topic = topic
        self.consumer = kafka.ShareConsumer(properties | {"share.acknowledgement.mode": "explicit"})
        self.consumer.subscribe([topic])

    def poll(self) -> Answer:
        messages = self.consumer.poll(0.1)
        return [f"{each.offset()},{each.delivery_count()},{record_of(each)}" for each in messages]

    def acknowledge(self, *acknowledgements: str) -> None:
        for acknowledgement in acknowledgements:
            place, kind = acknowledgement.split("=")
            partition, offset = map(int, place.split(":"))
            self.consumer.acknowledge_offset(
                self.topic, partition, offset, kafka.AcknowledgeType[kind.upper()]
            )
        for error in self.consumer.commit_sync().values():
            if error is not None:
                raise error

    def close(self) -> None:
        self.consumer.close()


class Admin:
    def __init__(self, properties: Properties) -> None:
        self.patience = int(properties.get("socket.timeout.ms", 60000)) / 1000
        self.admin = AdminClient(dict(properties))

    def create_topic(self, topic: str, partitions: str) -> Answer:
        try:
            self.admin.create_topics([NewTopic(topic, int(partitions))])[topic].result()
        except kafka.KafkaException as error:
            if error.args[0].code() == kafka.KafkaError.TOPIC_ALREADY_EXISTS:
                return ["exists"]
            raise
        return ["created"]

    def add_partitions(self, topic: str, total: str) -> None:
        self.admin.create_partitions([NewPartitions(topic, int(total))])[topic].result()

    def delete_topic(self, topic: str) -> None:
        self.admin.delete_topics([topic])[topic].result()

    def topics(self) -> Answer:
        return list(self.admin.list_topics(timeout=self.patience).topics)

    def groups(self) -> Answer:
        return [group.group_id for group in self.admin.list_consumer_groups().result().valid]

    def offsets(self, group: str) -> Answer:
        found = self.admin.list_consumer_group_offsets([kafka.ConsumerGroupTopicPartitions(group)])
        return [f"{each.partition}:{each.offset}" for each in found[group].result().topic_partitions]


serve(Producer, Consumer, Admin, share=ShareMember)
