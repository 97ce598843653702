// Drives KafkaJS with the line protocol of ../README.md.

import { Buffer } from "node:buffer";
import process from "node:process";
import { createInterface } from "node:readline";
import kafkajs from "kafkajs";

/** @typedef {Record<string, any>} Options */
/** @typedef {Record<string, (...fields: string[]) => Promise<unknown[] | void>>} Commands */

/** @type {Record<string, string>} */
const OPTION_NAMES = {
  "auto.commit.interval.ms": "autoCommitInterval",
  "client.id": "clientId",
  "client.rack": "rackId",
  "enable.auto.commit": "autoCommit",
  "fetch.max.wait.ms": "maxWaitTimeInMs",
  "group.id": "groupId",
  "heartbeat.interval.ms": "heartbeatInterval",
  "metadata.max.age.ms": "metadataMaxAge",
  "session.timeout.ms": "sessionTimeout",
  "transactional.id": "transactionalId",
};

/**
 * Each consumer's positions, as a transaction takes them.
 * @type {Record<string, () => kafkajs.Offsets & { consumerGroupId: string }>}
 */
const offsetsOf = {};

/** @param {unknown[]} fields */
function emit(...fields) {
  process.stdout.write(fields.map((field) => String(field).replace(/\s+/g, " ")).join("\t") + "\n");
}

/**
 * A name that is not in the table is KafkaJS's own, as in `sasl={"mechanism": "plain", ...}`.
 * @param {string[]} pairs
 * @returns {Options}
 */
function parseOptions(pairs) {
  const entries = pairs.map((pair) => {
    const [name, text] = pair.split(/=(.*)/);
    return [OPTION_NAMES[name] ?? name, /^(\d+|true|false|\{.*)$/.test(text) ? JSON.parse(text) : text];
  });
  return Object.fromEntries(entries);
}

/**
 * KafkaJS leaves it to the application to fetch tokens.
 * @param {{ url: string, login: string }} endpoint
 */
async function fetchToken({ url, login }) {
  const headers = { authorization: `Basic ${btoa(login)}` };
  const body = new URLSearchParams({ grant_type: "client_credentials" });
  const response = await fetch(url, { method: "POST", headers, body });
  return { value: /** @type {{ access_token: string }} */ (await response.json()).access_token };
}

/** @param {Options} options */
function kafka(options) {
  if (options.sasl?.mechanism === "oauthbearer")
    options.sasl.oauthBearerProvider = () => fetchToken(options.sasl);
  const logCreator = () => (/** @type {kafkajs.LogEntry} */ entry) =>
    process.stderr.write(JSON.stringify(entry.log) + "\n");
  return new kafkajs.Kafka({ ...options, brokers: options["bootstrap.servers"].split(","), logCreator });
}

/**
 * @param {string} text
 * @returns {kafkajs.Message}
 */
function parseRecord(text) {
  const [partition, timestamp, ...rest] = text.split(",");
  const [key, value, ...flat] = rest.map((item) => (item === "-" ? null : Buffer.from(item, "hex")));
  /** @type {Options} */
  const headers = {};
  for (let index = 0; index < flat.length; index += 2) {
    (headers[String(flat[index])] ??= []).push(flat[index + 1]);
  }
  return { partition: partition === "-" ? undefined : Number(partition), timestamp, key, value, headers };
}

/**
 * @param {number} partition
 * @param {kafkajs.KafkaMessage} message
 */
function formatRecord(partition, { timestamp, key, value, headers }) {
  const flat = Object.entries(headers ?? {}).flatMap(([name, values]) =>
    [values].flat().flatMap((v) => [name, v]),
  );
  const items = [key, value, ...flat].map((item) => (item == null ? "-" : Buffer.from(item).toString("hex")));
  return [partition, timestamp, ...items].join(",");
}

/**
 * @param {Options} options
 * @returns {Promise<Commands>}
 */
async function openProducer(options) {
  const producer = kafka(options).producer(options);
  await producer.connect();
  const { GZIP, None } = kafkajs.CompressionTypes;
  const compression = options["compression.type"] === "gzip" ? GZIP : None;
  /** @type {kafkajs.Transaction} */
  let transaction;
  return {
    send: async (topic, ...records) => {
      await (transaction ?? producer).send({ topic, compression, messages: records.map(parseRecord) });
    },
    begin: async () => {
      transaction = await producer.transaction();
    },
    "add-offsets": (consumer) => transaction.sendOffsets(offsetsOf[consumer]()),
    commit: () => transaction.commit(),
    abort: () => transaction.abort(),
    close: () => producer.disconnect(),
  };
}

/**
 * @param {string} id
 * @param {string} topic
 * @param {Options} options
 * @returns {Promise<Commands>}
 */
async function openConsumer(id, topic, options) {
  const readUncommitted = options["isolation.level"] === "read_uncommitted";
  const consumer = kafka(options).consumer({ ...options, groupId: options.groupId, readUncommitted });
  /** @type {number[]} */
  let owned = [];
  /** @type {Map<number, string>} */
  const positions = new Map();
  offsetsOf[id] = () => ({
    consumerGroupId: options.groupId,
    topics: [{ topic, partitions: [...positions].map(([partition, offset]) => ({ partition, offset })) }],
  });
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    emit("revoked", id, ...owned);
    owned = payload.memberAssignment[topic] ?? [];
    positions.clear();
    emit("assigned", id, ...owned);
  });
  consumer.on(consumer.events.CRASH, ({ payload }) => payload.restart || emit("failed", id, payload.error));
  await consumer.connect();
  await consumer.subscribe({ topics: [topic], fromBeginning: options["auto.offset.reset"] === "earliest" });
  // It returns only once the member has joined, which may wait for members that are yet to be started.
  consumer
    .run({
      ...options,
      eachMessage: async ({ partition, message }) => {
        positions.set(partition, String(Number(message.offset) + 1));
        emit("record", id, message.offset, formatRecord(partition, message));
      },
    })
    .catch((error) => emit("failed", id, error));
  return {
    commit: () =>
      consumer.commitOffsets([...positions].map(([partition, offset]) => ({ topic, partition, offset }))),
    close: () => consumer.disconnect(),
  };
}

/**
 * @param {Options} options
 * @returns {Promise<Commands>}
 */
async function openAdmin(options) {
  const admin = kafka(options).admin(options);
  await admin.connect();
  return {
    "create-topic": async (topic, partitions) => {
      // Its wait for leaders fails if Kafka has not heard of the topic yet.
      const topics = [{ topic, numPartitions: Number(partitions) }];
      return [(await admin.createTopics({ topics, waitForLeaders: false })) ? "created" : "exists"];
    },
    "add-partitions": async (topic, total) => {
      await admin.createPartitions({ topicPartitions: [{ topic, count: Number(total) }] });
    },
    "delete-topic": (topic) => admin.deleteTopics({ topics: [topic] }),
    topics: () => admin.listTopics(),
    groups: async () => (await admin.listGroups()).groups.map((group) => group.groupId),
    offsets: async (groupId) => {
      const topics = await admin.fetchOffsets({ groupId });
      return topics.flatMap((topic) =>
        topic.partitions.map(({ partition, offset }) => `${partition}:${offset}`),
      );
    },
    close: () => admin.disconnect(),
  };
}

/** @type {Record<string, Commands>} */
const clients = {};

/** @param {string[]} fields */
async function carryOut([verb, id, ...rest]) {
  if (verb === "producer") {
    clients[id] = await openProducer(parseOptions(rest));
  } else if (verb === "subscribe") {
    clients[id] = await openConsumer(id, rest[0], parseOptions(rest.slice(1)));
  } else if (verb === "admin") {
    clients[id] = await openAdmin(parseOptions(rest));
  } else {
    return clients[id][verb](...rest);
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  try {
    emit("ok", ...((await carryOut(line.split("\t"))) ?? []));
  } catch (error) {
    emit("error", error instanceof Error ? error.stack : error);
  }
}
process.exit(0);
