import java.util.ArrayList;
import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.config.ShareKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultShareConsumerFactory;
import org.springframework.kafka.listener.ContainerProperties.ShareAckMode;
import org.springframework.kafka.support.ShareAcknowledgment;

/** A KafkaListener in Spring's share container, which leaves each acknowledgement to a command. */
@EnableKafka
public final class SpringShareMember implements Lines.Client {
    /** More than a share group has in flight in any test. */
    private static final int CAPACITY = 10_000;

    /** The broker's answer for one record. The error is null if it took the acknowledgement. */
    private record Outcome(String place, Exception error) {}

    private final String topic;
    private final AnnotationConfigApplicationContext context = new AnnotationConfigApplicationContext();
    private final BlockingQueue<String> deliveries = new ArrayBlockingQueue<>(CAPACITY);
    private final BlockingQueue<Outcome> outcomes = new ArrayBlockingQueue<>(CAPACITY);
    private final Map<String, ShareAcknowledgment> held = new ConcurrentHashMap<>();

    private SpringShareMember(String topic) {
        this.topic = topic;
    }

    static Lines.Client start(String topic, Map<String, Object> properties) {
        var member = new SpringShareMember(topic);
        var consumers = new DefaultShareConsumerFactory<byte[], byte[]>(
                properties, ByteArrayDeserializer::new, ByteArrayDeserializer::new);
        var containers = new ShareKafkaListenerContainerFactory<>(consumers);
        containers.getContainerProperties().setShareAckMode(ShareAckMode.MANUAL);
        containers.getContainerProperties().setAcknowledgementCommitCallback(member::committed);
        member.context.registerBean("containers", ShareKafkaListenerContainerFactory.class, () -> containers);
        member.context.registerBean(SpringShareMember.class, () -> member);
        member.context.refresh();
        return member;
    }

    public String getTopic() {
        return topic;
    }

    @KafkaListener(topics = "#{__listener.topic}", containerFactory = "containers")
    public void handle(ConsumerRecord<byte[], byte[]> record, ShareAcknowledgment acknowledgment) {
        held.put(ShareDriver.place(record), acknowledgment);
        deliveries.add(ShareDriver.delivery(record));
    }

    private void committed(Map<TopicIdPartition, Set<Long>> offsets, Exception error) {
        offsets.forEach((partition, each) ->
                each.forEach(offset -> outcomes.add(new Outcome(partition.partition() + ":" + offset, error))));
    }

    @Override
    public Collection<?> carryOut(String verb, List<String> arguments) throws Exception {
        switch (verb) {
            case "poll" -> {
                return poll();
            }
            case "acknowledge" -> acknowledge(arguments);
            case "close" -> context.close();
            default -> throw new IllegalArgumentException(verb);
        }
        return List.of();
    }

    private List<String> poll() throws InterruptedException {
        List<String> found = new ArrayList<>();
        String next = deliveries.poll(100, TimeUnit.MILLISECONDS);
        while (next != null) {
            found.add(next);
            next = deliveries.poll(100, TimeUnit.MILLISECONDS);
        }
        return found;
    }

    private void acknowledge(List<String> acknowledgements) throws Exception {
        Set<String> unanswered = new HashSet<>();
        for (String acknowledgement : acknowledgements) {
            String[] parts = acknowledgement.split("=");
            String place = parts[0];
            unanswered.add(place);
            switch (parts[1]) {
                case "accept" -> held.remove(place).acknowledge();
                case "release" -> held.remove(place).release();
                case "reject" -> held.remove(place).reject();
                case "renew" -> held.get(place).renew();
                default -> throw new IllegalArgumentException(acknowledgement);
            }
        }
        while (!unanswered.isEmpty()) {
            Outcome outcome = outcomes.take();
            if (outcome.error() != null) {
                throw outcome.error();
            }
            unanswered.remove(outcome.place());
        }
    }
}
