import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Drives the Java client 4.x: its KafkaShareConsumer here, and all that 3.x has too in JavaDriver. */
public final class ShareDriver implements Lines.Client {
    private static final Duration POLL = Duration.ofMillis(100);

    private final KafkaShareConsumer<byte[], byte[]> consumer;
    private final Map<String, ConsumerRecord<byte[], byte[]>> held = new HashMap<>();

    private ShareDriver(String topic, Map<String, Object> properties) {
        properties.put("share.acknowledgement.mode", "explicit");
        consumer = new KafkaShareConsumer<>(properties, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.subscribe(List.of(topic));
    }

    /** Serves commands until standard input ends. */
    public static void main(String[] ignored) throws IOException {
        Lines.serve((verb, id, arguments) -> verb.equals("share")
                ? new ShareDriver(arguments.get(0), Lines.properties(arguments, 1))
                : JavaDriver.open(verb, id, arguments));
    }

    /** How an acknowledgement names a record. */
    static String place(ConsumerRecord<byte[], byte[]> record) {
        return record.partition() + ":" + record.offset();
    }

    static String delivery(ConsumerRecord<byte[], byte[]> record) {
        return record.offset() + "," + record.deliveryCount().orElseThrow() + "," + Lines.text(record);
    }

    @Override
    public Collection<?> carryOut(String verb, List<String> arguments) {
        switch (verb) {
            case "poll" -> {
                return poll();
            }
            case "acknowledge" -> acknowledge(arguments);
            case "close" -> consumer.close();
            default -> throw new IllegalArgumentException(verb);
        }
        return List.of();
    }

    private List<String> poll() {
        List<String> deliveries = new ArrayList<>();
        for (var record : consumer.poll(POLL)) {
            held.put(place(record), record);
            deliveries.add(delivery(record));
        }
        return deliveries;
    }

    private void acknowledge(List<String> acknowledgements) {
        int renewed = 0;
        for (String acknowledgement : acknowledgements) {
            String[] parts = acknowledgement.split("=");
            AcknowledgeType type = AcknowledgeType.valueOf(parts[1].toUpperCase(Locale.ROOT));
            consumer.acknowledge(held.remove(parts[0]), type);
            renewed += type == AcknowledgeType.RENEW ? 1 : 0;
        }
        for (Optional<KafkaException> error : consumer.commitSync().values()) {
            if (error.isPresent()) {
                throw error.get();
            }
        }
        // A renewed record can be acknowledged again only once a poll has returned it again.
        while (renewed > 0) {
            renewed -= poll().size();
        }
    }
}
