import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.LongAdder;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;

/** The Java client's side of src/load/swarm.rs. Each acknowledgement's callback sends the next record, which saves a thread. */
final class Swarm {
    private final LongAdder count = new LongAdder();
    private final CountDownLatch running;
    private final long end;

    private Swarm(int producers, long end) {
        running = new CountDownLatch(producers);
        this.end = end;
    }

    static String run(Map<String, Object> config, String topic, int partitions, int producers, long timeMs) throws Exception {
        byte[] value = new byte[100];
        Arrays.fill(value, (byte) '.');
        Map<String, Object> writing = new HashMap<>(config);
        writing.put("linger.ms", 0);
        List<KafkaProducer<byte[], byte[]>> ready = new ArrayList<>();
        for (int number = 0; number < producers; number++) {
            ready.add(Load.producer(writing));
            ready.get(number).send(new ProducerRecord<>(topic, number % partitions, null, value), Load::delivered);
        }
        ready.forEach(KafkaProducer::flush);
        long start = System.nanoTime();
        Swarm swarm = new Swarm(producers, start + timeMs * 1_000_000);
        for (int number = 0; number < producers; number++) {
            swarm.send(ready.get(number), new ProducerRecord<>(topic, number % partitions, null, value));
        }
        swarm.running.await();
        long elapsed = System.nanoTime() - start;
        ready.forEach(KafkaProducer::close);
        try (KafkaConsumer<byte[], byte[]> consumer = Load.consumer(config)) {
            long stored = consumer.endOffsets(Load.partitions(consumer, topic)).values().stream().mapToLong(end -> end).sum();
            return elapsed + " " + swarm.count.sum() + " " + stored;
        }
    }

    private void send(KafkaProducer<byte[], byte[]> producer, ProducerRecord<byte[], byte[]> record) {
        producer.send(record, (metadata, error) -> {
            Load.delivered(metadata, error);
            count.increment();
            if (System.nanoTime() < end) {
                send(producer, record);
            } else {
                running.countDown();
            }
        });
    }
}
