import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;

/** The Java client's side of src/load/sweep.rs. */
final class Sweep {
    private static final int PATIENCE_MS = 600_000;

    private Sweep() {}

    static String spread(Map<String, Object> config, String stem, int topics, int partitions, String[] setting)
            throws Exception {
        try (Admin admin = Admin.create(config)) {
            admin.describeCluster().nodes().get();
            long start = System.nanoTime();
            List<Future<Void>> creating = new ArrayList<>();
            for (int number = 0; number < topics; number++) {
                NewTopic topic = new NewTopic(stem + "-" + number, Optional.of(partitions), Optional.empty());
                creating.add(admin.createTopics(List.of(topic.configs(Map.of(setting[0], setting[1])))).all());
            }
            for (Future<Void> created : creating) {
                created.get();
            }
            return touch(config, stem, topics, partitions, start);
        }
    }

    static String touch(Map<String, Object> config, String stem, int topics, int partitions) throws Exception {
        return touch(config, stem, topics, partitions, System.nanoTime());
    }

    private static String touch(Map<String, Object> config, String stem, int topics, int partitions, long start)
            throws Exception {
        // Every partition's batch fits in the buffer at once, and a server that is ready is soon noticed.
        config.putAll(Map.of("batch.size", 512, "reconnect.backoff.max.ms", 100, "retry.backoff.max.ms", 250));
        config.putAll(Map.of("max.block.ms", PATIENCE_MS, "delivery.timeout.ms", PATIENCE_MS));
        try (KafkaProducer<byte[], byte[]> producer = Load.producer(config)) {
            List<Future<RecordMetadata>> sent = new ArrayList<>();
            // One record at a time finds when each topic is ready. Retrying them all would take CPU from the server.
            for (int number = 0; number < topics; number++) {
                sent.add(producer.send(new ProducerRecord<>(stem + "-" + number, partitions - 1, null, new byte[100])));
                sent.get(number).get();
            }
            for (int number = 0; number < topics; number++) {
                for (int partition = 0; partition < partitions - 1; partition++) {
                    sent.add(producer.send(new ProducerRecord<>(stem + "-" + number, partition, null, new byte[100])));
                }
            }
            long offsets = 0;
            for (Future<RecordMetadata> one : sent) {
                offsets += one.get().offset();
            }
            return (System.nanoTime() - start) + " " + sent.size() + " " + offsets;
        }
    }
}
