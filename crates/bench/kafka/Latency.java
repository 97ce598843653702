import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;

/** The Java client's side of src/load/latency.rs. */
final class Latency {
    private static final long NAP_NANOS = 200_000;
    private static final Duration SILENCE = Duration.ofSeconds(60);

    private Latency() {}

    static String tuned(Map<String, Object> config, String topic, String[] words) throws Exception {
        Map<String, Object> reading = new HashMap<>(config);
        reading.put("max.poll.records", Load.RECORDS_PER_POLL);
        config.putAll(Map.of("batch.size", 256 << 10, "linger.ms", 1, "max.request.size", 8 << 20));
        return measure(config, reading, topic, words);
    }

    static String measure(Map<String, Object> config, Map<String, Object> reading, String topic, String[] words)
            throws Exception {
        long perSecond = Long.parseLong(words[3]);
        int size = Integer.parseInt(words[4]);
        long warmUpMs = Long.parseLong(words[5]);
        int records = Math.toIntExact((warmUpMs + Long.parseLong(words[6])) * perSecond / 1000);
        reading.put("auto.offset.reset", "earliest");
        byte[][] payloads = Load.payloads(size);
        long[] delays = new long[records];
        try (KafkaConsumer<byte[], byte[]> consumer = Load.consumer(reading);
                KafkaProducer<byte[], byte[]> producer = Load.producer(config)) {
            consumer.assign(Load.partitions(consumer, topic));
            consumer.assignment().forEach(consumer::position);
            producer.partitionsFor(topic);
            // No garbage of an earlier run is collected during this one.
            System.gc();
            long start = System.nanoTime();
            Thread sender = new Thread(() -> {
                for (long number = 0; number < records; number++) {
                    long due = number * 1_000_000_000L / perSecond;
                    while (System.nanoTime() - start < due) {
                        LockSupport.parkNanos(NAP_NANOS);
                    }
                    byte[] value = payloads[(int) (number % payloads.length)];
                    ByteBuffer.wrap(value).putLong(due);
                    producer.send(new ProducerRecord<>(topic, value), Load::delivered);
                }
            });
            sender.start();
            int timed = 0;
            for (int count = 0; count < records; ) {
                ConsumerRecords<byte[], byte[]> polled = consumer.poll(SILENCE);
                long now = System.nanoTime() - start;
                if (polled.isEmpty()) {
                    throw new IllegalStateException("only " + count + " of " + records + " records came");
                }
                for (ConsumerRecord<byte[], byte[]> record : polled) {
                    long due = ByteBuffer.wrap(record.value()).getLong();
                    if (due >= warmUpMs * 1_000_000) {
                        delays[timed++] = now - due;
                    }
                }
                count += polled.count();
            }
            sender.join();
            Arrays.sort(delays, 0, timed);
            return delays[(int) (timed * 99L / 100)] + " " + records + " " + delays[timed / 2];
        }
    }
}
