import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.Stream;
import java.util.zip.CRC32C;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Drives either server with Kafka's Java client. It takes the same commands as src/load/mod.rs, which describes them. */
public final class Load {
    private static final int PAYLOADS = 8192;
    static final int RECORDS_PER_POLL = 1000;
    private static final int RECORDS_PER_LOOK = 1024;
    private static final Duration SILENCE = Duration.ofSeconds(60);

    private Load() {}

    /** Answers each line of standard input with one of standard output. A failure in any thread ends the process. */
    public static void main(String[] arguments) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        BufferedReader commands = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        Crowd crowd = null;
        Group group = null;
        for (String line = commands.readLine(); line != null; line = commands.readLine()) {
            String[] words = line.split(" ");
            Map<String, Object> config = new HashMap<>();
            String[] target = words[1].split("#", 2);
            config.put("bootstrap.servers", target[0]);
            if (target.length > 1) {
                config.put("security.protocol", "SSL");
                config.put("ssl.truststore.type", "PEM");
                config.put("ssl.truststore.location", target[1]);
                config.put("ssl.cipher.suites", "TLS_AES_128_GCM_SHA256");
            }
            Map<String, Object> defaults = new HashMap<>(config);
            // The kernel sizes the socket buffers, as it does for Anabranch.
            config.put("send.buffer.bytes", -1);
            config.put("receive.buffer.bytes", -1);
            String topic = words[2];
            System.out.println(switch (words[0]) {
                case "create" -> create(config, topic, Integer.parseInt(words[3]), words[4].split("="));
                case "configure" -> configure(config, topic, words[3].split("="));
                case "delete" -> delete(config, topic);
                case "first-ack" -> firstAck(config, topic);
                case "produce" -> produce(config, topic, words);
                case "consume" -> consume(config, topic, Long.parseLong(words[3]), words[4]);
                case "count" -> count(config, topic);
                case "send-lines" -> sendLines(defaults, topic, words[3], Path.of(line.split(" ", 5)[4]));
                case "latency" -> Latency.tuned(config, topic, words);
                case "latency-at-defaults" -> Latency.measure(defaults, new HashMap<>(defaults), topic, words);
                case "latency-of-copy" -> Latency.measure(
                        defaults, new HashMap<>(Map.of("bootstrap.servers", words[7])), topic, words);
                case "swarm" -> Swarm.run(
                        config, topic, Integer.parseInt(words[3]), Integer.parseInt(words[4]), Long.parseLong(words[5]));
                case "spread" -> Sweep.spread(
                        config, topic, Integer.parseInt(words[3]), Integer.parseInt(words[4]), words[5].split("="));
                case "touch" -> Sweep.touch(config, topic, Integer.parseInt(words[3]), Integer.parseInt(words[4]));
                case "gather" -> {
                    group = new Group(config, topic, Integer.parseInt(words[3]), words[6]);
                    yield group.gather(Integer.parseInt(words[4]), Long.parseLong(words[5]));
                }
                case "admit" -> group.admit();
                case "widen" -> group.widen(Integer.parseInt(words[3]));
                case "auto" -> {
                    try (Admin admin = Admin.create(config)) {
                        Group.setLanes(admin, words[3], "auto").get();
                    }
                    yield "0 0 0";
                }
                case "disperse" -> group.disperse();
                case "leader" -> leader(config, topic);
                case "pulse" -> pulse(config, topic, Duration.ofMillis(Long.parseLong(words[3])));
                case "transact" -> Transactions.run(
                        config, topic, Integer.parseInt(words[3]), Duration.ofMillis(Long.parseLong(words[4])));
                case "feed" -> Crowd.feed(
                        config, topic, Long.parseLong(words[3]), Integer.parseInt(words[4]), Long.parseLong(words[5]));
                case "join" -> {
                    crowd = new Crowd(config, topic, words[3], Integer.parseInt(words[4]));
                    yield "0 0 0";
                }
                case "work" -> crowd.handle(
                        Long.parseLong(words[3]), Long.parseLong(words[4]), Duration.ofMillis(Long.parseLong(words[5])));
                case "leave" -> crowd.leave();
                case "queue" -> Queue.run(defaults, topic, words);
                default -> throw new IllegalArgumentException(line);
            });
        }
    }

    static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }

    /** A callback for writes that must not fail. */
    static void delivered(RecordMetadata metadata, Exception error) {
        if (error != null) {
            fail(error);
        }
    }

    static List<TopicPartition> partitions(KafkaConsumer<byte[], byte[]> consumer, String topic) {
        return consumer.partitionsFor(topic).stream().map(p -> new TopicPartition(topic, p.partition())).toList();
    }

    private static String create(Map<String, Object> config, String topic, int partitions, String[] setting)
            throws Exception {
        try (Admin admin = Admin.create(config)) {
            Map<String, String> configs = Map.of(setting[0], setting[1]);
            admin.createTopics(List.of(new NewTopic(topic, Optional.of(partitions), Optional.empty()).configs(configs))).all().get();
        }
        // Kafka answers before the partitions exist. Reading their ends waits for that, outside the timed run.
        try (KafkaConsumer<byte[], byte[]> consumer = consumer(config)) {
            while (consumer.partitionsFor(topic).size() < partitions) {
                Thread.sleep(10);
            }
            consumer.endOffsets(partitions(consumer, topic));
        }
        return "0 0 0";
    }

    private static String configure(Map<String, Object> config, String topic, String[] setting) throws Exception {
        try (Admin admin = Admin.create(config)) {
            AlterConfigOp set = new AlterConfigOp(new ConfigEntry(setting[0], setting[1]), AlterConfigOp.OpType.SET);
            ConfigResource resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
            admin.incrementalAlterConfigs(Map.of(resource, List.of(set))).all().get();
        }
        return "0 0 0";
    }

    private static String delete(Map<String, Object> config, String topic) throws Exception {
        try (Admin admin = Admin.create(config)) {
            admin.deleteTopics(List.of(topic)).all().get();
        }
        return "0 0 0";
    }

    private static String firstAck(Map<String, Object> config, String topic) throws Exception {
        for (String pause : List.of("reconnect.backoff", "retry.backoff")) {
            config.put(pause + ".ms", 10);
            config.put(pause + ".max.ms", 10);
        }
        long start = System.nanoTime();
        int brokers = config.get("bootstrap.servers").toString().split(",").length;
        if (brokers > 1) {
            try (Admin admin = Admin.create(config)) {
                while (admin.describeCluster().nodes().get().size() < brokers) {
                    Thread.sleep(10);
                }
            }
        }
        try (KafkaProducer<byte[], byte[]> producer = producer(config)) {
            producer.send(new ProducerRecord<>(topic, new byte[1])).get();
            return (System.nanoTime() - start) + " 1 0";
        }
    }

    private static String leader(Map<String, Object> config, String topic) {
        try (KafkaProducer<byte[], byte[]> producer = producer(config)) {
            return "0 " + producer.partitionsFor(topic).get(0).leader().id() + " 0";
        }
    }

    private static String pulse(Map<String, Object> config, String topic, Duration time) throws Exception {
        config.put("linger.ms", 0);
        long start = System.nanoTime();
        long longest = 0;
        long count = 0;
        try (KafkaProducer<byte[], byte[]> producer = producer(config)) {
            for (; System.nanoTime() - start < time.toNanos(); count++) {
                long sent = System.nanoTime();
                producer.send(new ProducerRecord<>(topic, new byte[1])).get();
                // The first write connects.
                longest = Math.max(longest, count == 0 ? 0 : System.nanoTime() - sent);
            }
        }
        return longest + " " + count + " 0";
    }

    private static String produce(Map<String, Object> config, String topic, String[] words) throws Exception {
        long records = Long.parseLong(words[3]);
        byte[][] payloads = payloads(Integer.parseInt(words[4]));
        config.put("batch.size", Integer.parseInt(words[5]));
        config.put("linger.ms", Integer.parseInt(words[6]));
        // Room for a full batch of every partition in one request.
        config.put("max.request.size", 8 << 20);
        long limit = Duration.ofMillis(Long.parseLong(words[7])).toNanos();
        try (KafkaProducer<byte[], byte[]> producer = producer(config)) {
            producer.partitionsFor(topic);
            long start = System.nanoTime();
            long count = 0;
            for (; count < records && (count % RECORDS_PER_LOOK != 0 || System.nanoTime() - start < limit); count++) {
                producer.send(new ProducerRecord<>(topic, payloads[(int) (count % PAYLOADS)]), Load::delivered);
            }
            producer.flush();
            return (System.nanoTime() - start) + " " + count + " 0";
        }
    }

    /** Sends a file whose lines are a key, a tab and a value. Reading it is not timed. */
    private static String sendLines(Map<String, Object> config, String topic, String codec, Path file) throws Exception {
        config.put("compression.type", codec);
        List<ProducerRecord<byte[], byte[]>> records;
        try (Stream<String> lines = Files.lines(file)) {
            records = lines.map(line -> line.split("\t", 2))
                    .map(fields -> new ProducerRecord<>(
                            topic, fields[0].getBytes(StandardCharsets.UTF_8), fields[1].getBytes(StandardCharsets.UTF_8)))
                    .toList();
        }
        System.gc();
        try (KafkaProducer<byte[], byte[]> producer = producer(config)) {
            producer.partitionsFor(topic);
            long start = System.nanoTime();
            records.forEach(record -> producer.send(record, Load::delivered));
            producer.flush();
            return (System.nanoTime() - start) + " " + records.size() + " 0";
        }
    }

    private static String count(Map<String, Object> config, String topic) {
        try (KafkaConsumer<byte[], byte[]> consumer = consumer(config)) {
            return "0 " + consumer.endOffsets(partitions(consumer, topic)).values().stream().mapToLong(end -> end).sum() + " 0";
        }
    }

    private static String consume(Map<String, Object> config, String topic, long records, String group) {
        config.put("group.id", group);
        config.put("auto.offset.reset", "earliest");
        config.put("max.poll.records", RECORDS_PER_POLL);
        AtomicLong start = new AtomicLong();
        try (KafkaConsumer<byte[], byte[]> consumer = consumer(config)) {
            consumer.subscribe(List.of(topic), new ConsumerRebalanceListener() {
                @Override
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
                    start.set(System.nanoTime());
                }

                @Override
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {}
            });
            CRC32C crc = new CRC32C();
            long count = 0;
            long checksum = 0;
            for (long before = -1; count < records && count > before; ) {
                before = count;
                for (ConsumerRecord<byte[], byte[]> record : consumer.poll(SILENCE)) {
                    crc.reset();
                    crc.update(record.value());
                    checksum += crc.getValue();
                    count++;
                }
            }
            long elapsed = System.nanoTime() - start.get();
            long stored = consumer.endOffsets(consumer.assignment()).values().stream().mapToLong(end -> end).sum();
            return elapsed + " " + Math.max(count, stored) + " " + checksum;
        }
    }

    static KafkaProducer<byte[], byte[]> producer(Map<String, Object> config) {
        config.put("acks", "all");
        config.put("enable.idempotence", true);
        return new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
    }

    static KafkaConsumer<byte[], byte[]> consumer(Map<String, Object> config) {
        return new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    /** The same bytes as src/payloads.rs makes. */
    static byte[][] payloads(int size) {
        byte[][] payloads = new byte[PAYLOADS][size];
        ByteBuffer words = ByteBuffer.allocate(size + Long.BYTES).order(ByteOrder.LITTLE_ENDIAN);
        long state = 1;
        for (byte[] payload : payloads) {
            for (words.clear(); words.position() < size; words.putLong(state)) {
                state ^= state << 13;
                state ^= state >>> 7;
                state ^= state << 17;
            }
            words.get(0, payload);
        }
        return payloads;
    }
}
