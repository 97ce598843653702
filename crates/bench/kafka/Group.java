import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;

/** The Java client's side of src/load/group.rs. */
final class Group {
    /** A sixth of the classic protocol's default. In the other protocol the broker sets it. */
    private static final int HEARTBEAT_MS = 500;
    private static final int KEYS = 10_000;
    private static final Duration POLL = Duration.ofMillis(100);
    private static final Duration PATIENCE = Duration.ofSeconds(300);

    private final Map<String, Object> writing;
    private final Map<String, Object> reading;
    private final String topic;
    private int partitions;
    private final List<Member> members = new ArrayList<>();
    private final AtomicLong read = new AtomicLong();
    private Thread feeder;
    private volatile boolean dispersing;

    private final class Member implements ConsumerRebalanceListener {
        private final AtomicInteger share = new AtomicInteger();
        private final Thread thread = new Thread(this::work);
        private volatile boolean dismissed;

        private void work() {
            try (KafkaConsumer<byte[], byte[]> consumer = Load.consumer(reading)) {
                consumer.subscribe(List.of(topic), this);
                while (!dismissed && !dispersing) {
                    read.addAndGet(consumer.poll(POLL).count());
                }
            }
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> assigned) {
            share.addAndGet(assigned.size());
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> revoked) {
            share.addAndGet(-revoked.size());
        }
    }

    Group(Map<String, Object> config, String topic, int partitions, String protocol) {
        this.topic = topic;
        this.partitions = partitions;
        writing = new HashMap<>(config);
        reading = new HashMap<>(config);
        reading.putAll(Map.of("group.id", topic, "group.protocol", protocol, "auto.offset.reset", "earliest"));
        if (protocol.equals("classic")) {
            reading.put("partition.assignment.strategy", CooperativeStickyAssignor.class.getName());
            reading.put("heartbeat.interval.ms", HEARTBEAT_MS);
        }
    }

    String gather(int size, long perSecond) throws InterruptedException {
        long start = System.nanoTime();
        for (int number = 0; number < size; number++) {
            add();
        }
        until(this::isBalanced);
        long elapsed = System.nanoTime() - start;
        feeder = new Thread(() -> feed(perSecond));
        feeder.start();
        until(() -> perSecond == 0 || read.get() > 0);
        return elapsed + " 0 0";
    }

    String admit() throws InterruptedException {
        // The last rebalance has set the members' heartbeats in step, and a join may come at any point between two.
        Thread.sleep(ThreadLocalRandom.current().nextInt(HEARTBEAT_MS));
        long start = System.nanoTime();
        Member guest = add();
        until(this::isBalanced);
        long elapsed = System.nanoTime() - start;
        guest.dismissed = true;
        guest.thread.join();
        members.remove(guest);
        until(this::isBalanced);
        return elapsed + " 0 0";
    }

    String widen(int width) throws Exception {
        try (Admin admin = Admin.create(writing)) {
            Thread.sleep(ThreadLocalRandom.current().nextInt(HEARTBEAT_MS));
            Future<Void> changed = setLanes(admin, topic, Integer.toString(width));
            until(() -> !isBalanced());
            long start = System.nanoTime();
            partitions *= width;
            until(this::isBalanced);
            long elapsed = System.nanoTime() - start;
            changed.get();
            return elapsed + " 0 0";
        }
    }

    static Future<Void> setLanes(Admin admin, String group, String lanes) {
        AlterConfigOp change = new AlterConfigOp(new ConfigEntry("lanes", lanes), AlterConfigOp.OpType.SET);
        ConfigResource resource = new ConfigResource(ConfigResource.Type.GROUP, group);
        return admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all();
    }

    String disperse() throws InterruptedException {
        dispersing = true;
        feeder.join();
        for (Member member : members) {
            member.thread.join();
        }
        return "0 " + read.get() + " 0";
    }

    private Member add() {
        Member member = new Member();
        members.add(member);
        member.thread.start();
        return member;
    }

    private void feed(long perSecond) {
        try (KafkaProducer<byte[], byte[]> producer = Load.producer(writing)) {
            byte[] value = new byte[1024];
            long start = System.nanoTime();
            for (long number = 0; perSecond > 0 && !dispersing; number++) {
                if (number * 1_000_000_000L / perSecond > System.nanoTime() - start) {
                    Thread.sleep(1);
                }
                byte[] key = Long.toString(number % KEYS).getBytes(StandardCharsets.UTF_8);
                producer.send(new ProducerRecord<>(topic, key, value), Load::delivered);
            }
        } catch (InterruptedException error) {
            Load.fail(error);
        }
    }

    private boolean isBalanced() {
        int least = partitions / members.size();
        int owned = 0;
        for (Member member : members) {
            int share = member.share.get();
            if (share < least || share > (partitions + members.size() - 1) / members.size()) {
                return false;
            }
            owned += share;
        }
        return owned == partitions;
    }

    private static void until(BooleanSupplier isSo) throws InterruptedException {
        long start = System.nanoTime();
        while (!isSo.getAsBoolean()) {
            if (System.nanoTime() - start > PATIENCE.toNanos()) {
                throw new IllegalStateException("the group has not settled after " + PATIENCE);
            }
            Thread.sleep(1);
        }
    }
}
