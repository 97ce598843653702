import java.io.IOException;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.TopicExistsException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Drives Apache Kafka's Java client, 3.x and 4.x. */
public final class JavaDriver {
    private static final Map<String, Poller> POLLERS = new HashMap<>();

    private JavaDriver() {}

    /** Serves commands until standard input ends. */
    public static void main(String[] arguments) throws IOException {
        Lines.serve(JavaDriver::open);
    }

    static Lines.Client open(String verb, String id, List<String> arguments) {
        return switch (verb) {
            case "producer" -> producer(Lines.properties(arguments, 0));
            case "admin" -> admin(Admin.create(Lines.properties(arguments, 0)));
            case "subscribe" -> {
                Poller poller = new Poller(id, Lines.properties(arguments, 1));
                poller.consumer.subscribe(List.of(arguments.get(0)), poller);
                yield poller.start();
            }
            case "assign" -> {
                Poller poller = new Poller(id, Lines.properties(arguments, 2));
                poller.consumer.assign(List.of(new TopicPartition(arguments.get(0), Integer.parseInt(arguments.get(1)))));
                yield poller.start();
            }
            default -> throw new IllegalArgumentException(verb);
        };
    }

    private static Lines.Client producer(Map<String, Object> properties) {
        var producer = new KafkaProducer<>(properties, new ByteArraySerializer(), new ByteArraySerializer());
        if (properties.containsKey("transactional.id")) {
            producer.initTransactions();
        }
        return (verb, arguments) -> {
            switch (verb) {
                case "send" -> {
                    var records = arguments.stream().skip(1).map(text -> Lines.record(arguments.get(0), text));
                    for (var delivery : records.map(producer::send).toList()) {
                        delivery.get();
                    }
                }
                case "begin" -> producer.beginTransaction();
                case "add-offsets" -> {
                    Poller poller = POLLERS.get(arguments.get(0));
                    producer.sendOffsetsToTransaction(
                            poller.call(poller::positions), poller.call(poller.consumer::groupMetadata));
                }
                case "commit" -> producer.commitTransaction();
                case "abort" -> producer.abortTransaction();
                case "close" -> producer.close();
                default -> throw new IllegalArgumentException(verb);
            }
            return List.of();
        };
    }

    // 3.x has only the listing of groups that 4.x deprecates.
    @SuppressWarnings({"deprecation", "removal"})
    private static Lines.Client admin(Admin admin) {
        return (verb, arguments) -> switch (verb) {
            case "create-topic" -> createTopic(admin, arguments.get(0), Integer.parseInt(arguments.get(1)));
            case "add-partitions" -> {
                var total = NewPartitions.increaseTo(Integer.parseInt(arguments.get(1)));
                admin.createPartitions(Map.of(arguments.get(0), total)).all().get();
                yield List.of();
            }
            case "delete-topic" -> {
                admin.deleteTopics(arguments).all().get();
                yield List.of();
            }
            case "topics" -> admin.listTopics().names().get();
            case "groups" -> admin.listConsumerGroups().all().get().stream().map(group -> group.groupId()).toList();
            case "offsets" -> {
                var offsets = admin.listConsumerGroupOffsets(arguments.get(0)).partitionsToOffsetAndMetadata().get();
                yield offsets.keySet().stream().map(p -> p.partition() + ":" + offsets.get(p).offset()).toList();
            }
            default -> throw new IllegalArgumentException(verb);
        };
    }

    private static List<String> createTopic(Admin admin, String topic, int partitions) throws Exception {
        try {
            admin.createTopics(List.of(new NewTopic(topic, partitions, (short) 1))).all().get();
            return List.of("created");
        } catch (ExecutionException error) {
            if (error.getCause() instanceof TopicExistsException) {
                return List.of("exists");
            }
            throw error;
        }
    }

    /** Polls a consumer on a thread of its own. Consumers are not thread-safe, so commands run there too. */
    private static final class Poller implements ConsumerRebalanceListener {
        private final boolean commitsOnRevoke;
        private final String id;
        private final KafkaConsumer<byte[], byte[]> consumer;
        private final BlockingQueue<Runnable> calls = new ArrayBlockingQueue<>(1);
        private boolean open = true;

        Poller(String id, Map<String, Object> properties) {
            this.id = id;
            commitsOnRevoke = properties.remove("commit.on.revoke") != null;
            consumer = new KafkaConsumer<>(properties, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        }

        Lines.Client start() {
            new Thread(this::run).start();
            POLLERS.put(id, this);
            return (verb, arguments) -> call(() -> carryOut(verb));
        }

        <T> T call(Callable<T> action) throws Exception {
            FutureTask<T> call = new FutureTask<>(action);
            calls.put(call);
            return call.get();
        }

        Map<TopicPartition, OffsetAndMetadata> positions() {
            Map<TopicPartition, OffsetAndMetadata> positions = new HashMap<>();
            consumer.assignment().forEach(each -> positions.put(each, new OffsetAndMetadata(consumer.position(each))));
            return positions;
        }

        private void run() {
            while (open) {
                try {
                    var records = consumer.poll(Duration.ofMillis(200));
                    if (!records.isEmpty()) {
                        Lines.emit("polled", List.of(id, records.count()));
                    }
                    records.forEach(record -> Lines.emitRecord(id, record));
                } catch (RuntimeException error) {
                    error.printStackTrace();
                    Lines.emit("failed", List.of(id, error));
                }
                if (!calls.isEmpty()) {
                    calls.remove().run();
                }
            }
        }

        private Collection<?> carryOut(String verb) {
            switch (verb) {
                case "topics" -> {
                    return consumer.listTopics().keySet();
                }
                case "commit" -> consumer.commitSync();
                case "close" -> {
                    open = false;
                    consumer.close();
                }
                default -> throw new IllegalArgumentException(verb);
            }
            return List.of();
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
            Lines.emitPartitions("assigned", id, partitions);
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            if (commitsOnRevoke && open) {
                consumer.commitSync();
            }
            Lines.emitPartitions("revoked", id, partitions);
        }
    }
}
