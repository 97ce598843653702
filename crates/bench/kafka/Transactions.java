import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;

/** The Java client's side of src/load/transactions.rs. */
final class Transactions {
    private static final int PARTITIONS = 4;
    private static final Duration SILENCE = Duration.ofSeconds(60);

    private Transactions() {}

    static String run(Map<String, Object> config, String topic, int producers, Duration time) throws Exception {
        List<KafkaProducer<byte[], byte[]>> ready = new ArrayList<>();
        for (int number = 0; number < producers; number++) {
            Map<String, Object> own = new HashMap<>(config);
            own.put("transactional.id", topic + "-" + number);
            // A write that meets the markers of the last commit is not held for the default 100 ms.
            own.put("retry.backoff.ms", 1);
            KafkaProducer<byte[], byte[]> producer = Load.producer(own);
            producer.initTransactions();
            producer.partitionsFor(topic);
            ready.add(producer);
        }
        ExecutorService threads = Executors.newFixedThreadPool(producers);
        long start = System.nanoTime();
        long end = start + time.toNanos();
        long commits = 0;
        for (Future<Long> one : ready.stream().map(p -> threads.submit(() -> commit(p, topic, end))).toList()) {
            commits += one.get();
        }
        long elapsed = System.nanoTime() - start;
        threads.shutdown();
        ready.forEach(KafkaProducer::close);
        return elapsed + " " + commits + " " + readBack(config, topic, commits * PARTITIONS);
    }

    private static long commit(KafkaProducer<byte[], byte[]> producer, String topic, long end) {
        byte[] value = new byte[100];
        Arrays.fill(value, (byte) '.');
        long commits = 0;
        for (; System.nanoTime() < end; commits++) {
            producer.beginTransaction();
            for (int partition = 0; partition < PARTITIONS; partition++) {
                producer.send(new ProducerRecord<>(topic, partition, null, value));
            }
            producer.commitTransaction();
        }
        return commits;
    }

    private static long readBack(Map<String, Object> config, String topic, long records) {
        config.put("isolation.level", "read_committed");
        config.put("auto.offset.reset", "earliest");
        try (KafkaConsumer<byte[], byte[]> consumer = Load.consumer(config)) {
            consumer.assign(IntStream.range(0, PARTITIONS).mapToObj(p -> new TopicPartition(topic, p)).toList());
            long found = 0;
            for (long before = -1; found < records && found > before; ) {
                before = found;
                found += consumer.poll(SILENCE).count();
            }
            return found;
        }
    }
}
