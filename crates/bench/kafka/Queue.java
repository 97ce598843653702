import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** A share group whose members are threads. src/rows/queues.rs describes the command. */
final class Queue {
    private static final Duration POLL = Duration.ofMillis(100);
    private static final int RECORD_BYTES = 100;
    private static final int DEFAULT_BATCH_BYTES = 16 << 10;
    /** What a member with a slow handler takes at a time, so that all members have work. */
    private static final int SLOW_RECORDS_PER_POLL = 20;

    private final String topic;
    private final int size;
    private final int records;
    private final long handlerMs;
    private final boolean isOrdered;
    private final AtomicIntegerArray deliveries;
    private final AtomicIntegerArray handledOfKey = new AtomicIntegerArray(Crowd.KEYS);
    private final AtomicLong handled = new AtomicLong();
    private final AtomicLong repeated = new AtomicLong();
    private final CountDownLatch filled = new CountDownLatch(1);
    private volatile boolean joining = true;
    private volatile boolean leaving;

    private Queue(String topic, String[] words) {
        this.topic = topic;
        size = Integer.parseInt(words[3]);
        records = Integer.parseInt(words[4]);
        handlerMs = Long.parseLong(words[5]);
        isOrdered = words[7].equals("key");
        deliveries = new AtomicIntegerArray(records);
    }

    static String run(Map<String, Object> defaults, String topic, String[] words) throws Exception {
        return new Queue(topic, words).measure(defaults, Duration.ofMillis(Long.parseLong(words[6])));
    }

    private String measure(Map<String, Object> defaults, Duration limit) throws Exception {
        List<Thread> members = join(defaults);
        Map<String, Object> producer = new HashMap<>(defaults);
        producer.put("batch.size", DEFAULT_BATCH_BYTES);
        Crowd.feed(producer, topic, records, RECORD_BYTES, 1_000_000_000L);

        long start = System.nanoTime();
        filled.countDown();
        while (handled.get() < records && System.nanoTime() - start < limit.toNanos()) {
            Thread.sleep(2);
        }
        String answer = (System.nanoTime() - start) + " " + handled.get() + " " + repeated.get();
        leaving = true;
        for (Thread member : members) {
            member.join();
        }
        return answer;
    }

    /** Returns once every member has partitions. The group has the topic's name. */
    private List<Thread> join(Map<String, Object> defaults) throws Exception {
        Map<String, Object> config = new HashMap<>(defaults);
        config.put("group.id", topic);
        if (handlerMs > 0) {
            config.put("share.acquire.mode", "record_limit");
            config.put("max.poll.records", SLOW_RECORDS_PER_POLL);
        }
        List<Thread> members = new ArrayList<>();
        try (Admin admin = Admin.create(defaults)) {
            set(admin, "share.auto.offset.reset", "earliest");
            if (isOrdered) {
                set(admin, "share.order", "key");
            }
            for (int index = 0; index < size; index++) {
                members.add(new Thread(() -> work(config)));
            }
            members.forEach(Thread::start);
            while (!allAreAssigned(admin)) {
                Thread.sleep(50);
            }
        }
        joining = false;
        // By then no member is still in a poll.
        Thread.sleep(5 * POLL.toMillis());
        return members;
    }

    private void set(Admin admin, String name, String value) throws Exception {
        AlterConfigOp set = new AlterConfigOp(new ConfigEntry(name, value), AlterConfigOp.OpType.SET);
        admin.incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.GROUP, topic), List.of(set))).all().get();
    }

    private boolean allAreAssigned(Admin admin) throws Exception {
        try {
            var group = admin.describeShareGroups(List.of(topic)).all().get().get(topic);
            var assigned = group.members().stream()
                    .filter(member -> member.memberEpoch() == group.groupEpoch())
                    .filter(member -> !member.assignment().topicPartitions().isEmpty());
            return assigned.count() == size;
        } catch (ExecutionException error) {
            if (error.getCause() instanceof GroupIdNotFoundException) {
                return false;
            }
            throw error;
        }
    }

    /** Each poll accepts the records of the one before. */
    private void work(Map<String, Object> config) {
        try (var consumer = new KafkaShareConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(topic));
            while (!leaving) {
                if (!joining) {
                    filled.await();
                }
                for (ConsumerRecord<byte[], byte[]> record : consumer.poll(POLL)) {
                    if (leaving) {
                        return;
                    }
                    handle((int) ByteBuffer.wrap(record.value()).getLong());
                }
            }
        } catch (InterruptedException error) {
            Load.fail(error);
        }
    }

    private void handle(int number) throws InterruptedException {
        if (handlerMs > 0) {
            Thread.sleep(handlerMs);
        }
        if (deliveries.getAndIncrement(number) > 0) {
            repeated.incrementAndGet();
            return;
        }
        if (isOrdered && handledOfKey.getAndIncrement(number % Crowd.KEYS) != number / Crowd.KEYS && !leaving) {
            throw new IllegalStateException("record " + number + " came out of its key's order");
        }
        handled.incrementAndGet();
    }
}
