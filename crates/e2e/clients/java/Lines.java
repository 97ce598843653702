import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;

/** The line protocol of ../README.md, for the drivers that are written in Java. */
final class Lines {
    /** A producer, a consumer or an admin client. */
    interface Client {
        Collection<?> carryOut(String verb, List<String> arguments) throws Exception;
    }

    /** Makes the client that a command asks for. */
    interface Opener {
        Client open(String verb, String id, List<String> arguments);
    }

    private static final HexFormat HEX = HexFormat.of();

    private Lines() {}

    static void serve(Opener opener) throws IOException {
        Map<String, Client> clients = new HashMap<>();
        BufferedReader commands = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = commands.readLine(); line != null; line = commands.readLine()) {
            List<String> fields = List.of(line.split("\t"));
            String verb = fields.get(0);
            String id = fields.get(1);
            List<String> arguments = fields.subList(2, fields.size());
            try {
                if (clients.containsKey(id)) {
                    emit("ok", clients.get(id).carryOut(verb, arguments));
                } else {
                    clients.put(id, opener.open(verb, id, arguments));
                    emit("ok", List.of());
                }
            } catch (Exception error) {
                error.printStackTrace();
                emit("error", List.of(error));
            }
        }
        Runtime.getRuntime().halt(0);
    }

    static void emit(String start, Collection<?> fields) {
        System.out.println(
                start + fields.stream().map(f -> "\t" + f.toString().replaceAll("\\s+", " ")).collect(Collectors.joining()));
    }

    static void emitPartitions(String event, String id, Collection<TopicPartition> partitions) {
        emit(event + "\t" + id, partitions.stream().map(TopicPartition::partition).toList());
    }

    static void emitRecord(String id, ConsumerRecord<byte[], byte[]> record) {
        emit("record", List.of(id, record.offset(), text(record)));
    }

    static String text(ConsumerRecord<byte[], byte[]> record) {
        List<String> items = new ArrayList<>(
                List.of("" + record.partition(), "" + record.timestamp(), hex(record.key()), hex(record.value())));
        for (Header header : record.headers()) {
            items.add(hex(header.key().getBytes(StandardCharsets.UTF_8)));
            items.add(hex(header.value()));
        }
        return String.join(",", items);
    }

    static ProducerRecord<byte[], byte[]> record(String topic, String text) {
        String[] items = text.split(",", -1);
        Integer partition = items[0].equals("-") ? null : Integer.valueOf(items[0]);
        var record = new ProducerRecord<>(topic, partition, Long.valueOf(items[1]), bytes(items[2]), bytes(items[3]));
        for (int index = 4; index < items.length; index += 2) {
            record.headers().add(new String(bytes(items[index]), StandardCharsets.UTF_8), bytes(items[index + 1]));
        }
        return record;
    }

    /** The properties, which are the arguments from `first` on. */
    static Map<String, Object> properties(List<String> arguments, int first) {
        return arguments.stream()
                .skip(first)
                .map(pair -> pair.split("=", 2))
                .collect(Collectors.toMap(pair -> pair[0], pair -> pair[1]));
    }

    private static String hex(byte[] bytes) {
        return bytes == null ? "-" : HEX.formatHex(bytes);
    }

    private static byte[] bytes(String hex) {
        return hex.equals("-") ? null : HEX.parseHex(hex);
    }
}
