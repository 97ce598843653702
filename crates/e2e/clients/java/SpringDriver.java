import java.io.IOException;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.ConsumerSeekAware;

/** Drives Spring Kafka: a KafkaTemplate, and a KafkaListener that takes MESSAGE_PROCESSING_TIME ms a record. */
public final class SpringDriver {
    private static final long PROCESSING_MS = Long.parseLong(System.getenv().getOrDefault("MESSAGE_PROCESSING_TIME", "0"));

    private SpringDriver() {}

    /** Serves commands until standard input ends. */
    public static void main(String[] ignored) throws IOException {
        Lines.serve((verb, id, arguments) -> switch (verb) {
            case "producer" -> producer(Lines.properties(arguments, 0));
            case "subscribe" -> consumer(new Listener(id, arguments.get(0)), Lines.properties(arguments, 1));
            case "share" -> SpringShareMember.start(arguments.get(0), Lines.properties(arguments, 1));
            // Spring's own admin client only declares topics.
            case "admin" -> JavaDriver.open(verb, id, arguments);
            default -> throw new IllegalArgumentException(verb);
        });
    }

    private static Lines.Client producer(Map<String, Object> properties) {
        var factory = new DefaultKafkaProducerFactory<>(properties, new ByteArraySerializer(), new ByteArraySerializer());
        var template = new KafkaTemplate<>(factory);
        return (verb, arguments) -> {
            switch (verb) {
                case "send" -> {
                    var records = arguments.stream().skip(1).map(text -> Lines.record(arguments.get(0), text));
                    records.map(record -> template.send(record)).toList().forEach(delivery -> delivery.join());
                }
                case "close" -> factory.destroy();
                default -> throw new IllegalArgumentException(verb);
            }
            return List.of();
        };
    }

    private static Lines.Client consumer(Listener listener, Map<String, Object> properties) {
        var containers = new ConcurrentKafkaListenerContainerFactory<byte[], byte[]>();
        containers.setConsumerFactory(
                new DefaultKafkaConsumerFactory<>(properties, new ByteArrayDeserializer(), new ByteArrayDeserializer()));
        containers.setContainerCustomizer(container -> container.setAlwaysClientIdSuffix(false));
        var context = new AnnotationConfigApplicationContext();
        context.getBeanFactory().registerSingleton("kafkaListenerContainerFactory", containers);
        context.registerBean(Listener.class, () -> listener);
        context.refresh();
        return (verb, arguments) -> {
            if (!verb.equals("close")) {
                throw new IllegalArgumentException(verb);
            }
            context.close();
            return List.of();
        };
    }

    /** The one bean of a consumer's context. Its container commits after each poll's records. */
    @EnableKafka
    public static final class Listener implements ConsumerSeekAware {
        private final String id;
        private final String topic;

        Listener(String id, String topic) {
            this.id = id;
            this.topic = topic;
        }

        public String getTopic() {
            return topic;
        }

        @KafkaListener(topics = "#{__listener.topic}")
        public void handle(ConsumerRecord<byte[], byte[]> record) throws InterruptedException {
            Thread.sleep(PROCESSING_MS);
            Lines.emitRecord(id, record);
        }

        @Override
        public void onPartitionsAssigned(Map<TopicPartition, Long> positions, ConsumerSeekCallback callback) {
            Lines.emitPartitions("assigned", id, positions.keySet());
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            Lines.emitPartitions("revoked", id, partitions);
        }
    }
}
