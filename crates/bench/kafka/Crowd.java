import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicLongArray;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ConsumerGroupDescription;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.TopicPartition;

/** A group whose members are threads, and the keyed records that it reads. src/load/crowd.rs describes the commands. */
final class Crowd {
    static final int KEYS = 10_000;
    private static final Duration POLL = Duration.ofMillis(100);

    private final List<Thread> members = new ArrayList<>();
    private final AtomicLongArray handledOfKey = new AtomicLongArray(KEYS);
    private final AtomicLong handled = new AtomicLong();
    private final AtomicInteger joined = new AtomicInteger();
    /** Nothing is read while it is negative. */
    private volatile long sleepMs = -1;
    private volatile boolean leaving;
    private volatile Exception failure;

    /** Returns once the group is stable. */
    Crowd(Map<String, Object> config, String topic, String group, int size) throws Exception {
        try (Admin admin = Admin.create(config)) {
            config.put("group.id", group);
            config.put("auto.offset.reset", "earliest");
            for (int index = 0; index < size; index++) {
                KafkaConsumer<byte[], byte[]> consumer = Load.consumer(config);
                members.add(new Thread(() -> work(consumer, topic)));
            }
            members.forEach(Thread::start);
            while (joined.get() < size || !isStable(admin, group)) {
                check();
                Thread.sleep(50);
            }
        }
    }

    private boolean isStable(Admin admin, String group) throws Exception {
        ConsumerGroupDescription found = admin.describeConsumerGroups(List.of(group)).all().get().get(group);
        return found.groupState() == GroupState.STABLE && found.members().size() == members.size();
    }

    private void work(KafkaConsumer<byte[], byte[]> consumer, String topic) {
        try (consumer) {
            consumer.subscribe(List.of(topic), new ConsumerRebalanceListener() {
                private boolean counted;

                @Override
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
                    consumer.pause(partitions);
                    joined.addAndGet(counted ? 0 : 1);
                    counted = true;
                }

                @Override
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {}
            });
            while (!leaving) {
                if (sleepMs >= 0) {
                    consumer.resume(consumer.paused());
                }
                for (ConsumerRecord<byte[], byte[]> record : consumer.poll(POLL)) {
                    if (leaving) {
                        return;
                    }
                    handle(ByteBuffer.wrap(record.value()).getLong());
                }
            }
        } catch (InterruptedException | RuntimeException error) {
            failure = error;
        }
    }

    private void handle(long number) throws InterruptedException {
        if (sleepMs > 0) {
            Thread.sleep(sleepMs);
        }
        if (handledOfKey.getAndIncrement((int) (number % KEYS)) != number / KEYS) {
            throw new IllegalStateException("record " + number + " came out of its key's order");
        }
        handled.incrementAndGet();
    }

    private void check() throws Exception {
        if (failure != null) {
            throw failure;
        }
    }

    String handle(long records, long sleepMs, Duration limit) throws Exception {
        long start = System.nanoTime();
        this.sleepMs = sleepMs;
        while (handled.get() < records && System.nanoTime() - start < limit.toNanos()) {
            check();
            Thread.sleep(2);
        }
        return (System.nanoTime() - start) + " " + handled.get() + " 0";
    }

    String leave() throws Exception {
        leaving = true;
        for (Thread member : members) {
            member.join();
        }
        check();
        return "0 0 0";
    }

    static String feed(Map<String, Object> config, String topic, long records, int size, long perSecond) throws Exception {
        config.putIfAbsent("batch.size", 256 << 10);
        try (KafkaProducer<byte[], byte[]> producer = Load.producer(config)) {
            producer.partitionsFor(topic);
            long start = System.nanoTime();
            for (long number = 0; number < records; number++) {
                if (number * 1_000_000_000L / perSecond > System.nanoTime() - start) {
                    Thread.sleep(1);
                }
                byte[] key = Long.toString(number % KEYS).getBytes(StandardCharsets.UTF_8);
                producer.send(new ProducerRecord<>(topic, key, ByteBuffer.allocate(size).putLong(number).array()));
            }
            producer.flush();
            return (System.nanoTime() - start) + " " + records + " 0";
        }
    }
}
