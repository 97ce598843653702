import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.google.protobuf.DescriptorProtos.FileDescriptorProto;
import com.google.protobuf.DescriptorProtos.FileDescriptorSet;
import com.google.protobuf.Descriptors.Descriptor;
import com.google.protobuf.Descriptors.FileDescriptor;
import com.google.protobuf.DynamicMessage;
import com.google.protobuf.util.JsonFormat;
import io.apicurio.registry.serde.avro.AvroKafkaDeserializer;
import io.apicurio.registry.serde.avro.AvroKafkaSerializer;
import io.apicurio.registry.serde.config.SerdeConfig;
import io.apicurio.registry.serde.jsonschema.JsonSchemaKafkaDeserializer;
import io.apicurio.registry.serde.jsonschema.JsonSchemaKafkaSerializer;
import io.apicurio.registry.serde.protobuf.ProtobufDeserializer;
import io.apicurio.registry.serde.protobuf.ProtobufKafkaSerializer;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.io.DecoderFactory;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.serialization.Deserializer;
import org.apache.kafka.common.serialization.Serializer;

/** Drives Apicurio's serdes, over {@link ConfluentApi}, with the serializers' protocol of ../README.md. */
public final class ApicurioDriver {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final HexFormat HEX = HexFormat.of();

    private final JsonNode request;
    private final ConfluentApi registry;
    private final Map<String, Object> settings = new HashMap<>();

    private ApicurioDriver(JsonNode request) {
        this.request = request;
        registry = new ConfluentApi(field("registry"));
    }

    public static void main(String[] arguments) throws IOException {
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = requests.readLine(); line != null; line = requests.readLine()) {
            Map<String, ?> answer;
            try {
                ApicurioDriver driver = new ApicurioDriver(JSON.readTree(line));
                answer = driver.field("verb").equals("write")
                        ? Map.of("bytes", HEX.formatHex(driver.write()), "headers", Map.of())
                        : Map.of("value", JSON.readTree(driver.read()));
            } catch (Exception error) {
                error.printStackTrace();
                answer = Map.of("error", error.toString());
            }
            System.out.writeBytes(JSON.writeValueAsBytes(answer));
            System.out.println();
        }
    }

    private String field(String name) {
        return request.get(name).asText();
    }

    private byte[] write() throws Exception {
        settings.put(SerdeConfig.AUTO_REGISTER_ARTIFACT, field("mode").equals("register"));
        settings.put(SerdeConfig.FIND_LATEST_ARTIFACT, field("mode").equals("latest"));
        Path file = Path.of(field("file"));
        JsonNode value = request.get("value");
        switch (field("format")) {
            case "AVRO" -> {
                Schema schema = new Schema.Parser().parse(file.toFile());
                var decoder = DecoderFactory.get().jsonDecoder(schema, value.toString());
                return serialize(new AvroKafkaSerializer<>(registry), new GenericDatumReader<>(schema).read(null, decoder));
            }
            case "JSON" -> {
                // It looks for the file on the class path.
                settings.put(SerdeConfig.SCHEMA_LOCATION, file.getFileName().toString());
                return serialize(new JsonSchemaKafkaSerializer<>(registry), value);
            }
            default -> {
                // By default it names the message in a way of its own, where Confluent's format has indexes.
                settings.put(SerdeConfig.SEND_TYPE_REF, false);
                settings.put(SerdeConfig.SEND_INDEXES, true);
                DynamicMessage.Builder message = DynamicMessage.newBuilder(generatedCode());
                JsonFormat.parser().merge(value.toString(), message);
                return serialize(new ProtobufKafkaSerializer<>(registry), message.build());
            }
        }
    }

    private <T> byte[] serialize(Serializer<T> serializer, T value) {
        try (serializer) {
            serializer.configure(settings, false);
            return serializer.serialize(field("topic"), new RecordHeaders(), value);
        }
    }

    /** The value, as JSON. */
    private String read() throws IOException {
        byte[] bytes = HEX.parseHex(field("bytes"));
        return switch (field("format")) {
            case "AVRO" -> deserialize(new AvroKafkaDeserializer<>(registry), bytes);
            case "JSON" -> deserialize(new JsonSchemaKafkaDeserializer<>(registry), bytes);
            default -> readProtobuf(bytes);
        };
    }

    private String deserialize(Deserializer<Object> deserializer, byte[] bytes) {
        try (deserializer) {
            deserializer.configure(settings, false);
            return deserializer.deserialize(field("topic"), new RecordHeaders(), bytes).toString();
        }
    }

    /**
     * It skips the indexes, so it must be told the type. A program would name a generated class to
     * ProtobufKafkaDeserializer. This names the message to the class behind that one, so that the descriptor is built from
     * the registry's text.
     */
    private String readProtobuf(byte[] bytes) throws IOException {
        settings.put(SerdeConfig.READ_TYPE_REF, false);
        settings.put(SerdeConfig.READ_INDEXES, true);
        settings.put(SerdeConfig.DESERIALIZER_SPECIFIC_VALUE_RETURN_CLASS, DynamicMessage.class.getName());
        try (var deserializer = new ProtobufDeserializer<DynamicMessage>(registry)) {
            deserializer.configure(new SerdeConfig(settings), false);
            deserializer.setMessageTypeName(messageName());
            return JsonFormat.printer().print(deserializer.deserializeData(field("topic"), bytes));
        }
    }

    private String messageName() {
        return field("message").substring(field("message").lastIndexOf('.') + 1);
    }

    private Descriptor generatedCode() throws Exception {
        Map<String, FileDescriptor> built = new HashMap<>();
        byte[] descriptors = Files.readAllBytes(Path.of(field("descriptors")));
        for (FileDescriptorProto file : FileDescriptorSet.parseFrom(descriptors).getFileList()) {
            FileDescriptor[] imports = file.getDependencyList().stream().map(built::get).toArray(FileDescriptor[]::new);
            built.put(file.getName(), FileDescriptor.buildFrom(file, imports));
        }
        return built.get(Path.of(field("file")).getFileName().toString()).findMessageTypeByName(messageName());
    }
}
