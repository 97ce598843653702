import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import io.apicurio.registry.resolver.client.RegistryArtifactReference;
import io.apicurio.registry.resolver.client.RegistryClientFacade;
import io.apicurio.registry.resolver.client.RegistryVersionCoordinates;
import io.apicurio.registry.resolver.strategy.ArtifactReference;
import java.io.IOException;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * Lets Apicurio's serdes use a registry with Confluent's REST API. Their own clients speak only Apicurio's.
 *
 * <p>An artifact is a subject, groups are ignored, and a schema's id is both its content id and its global id.
 */
final class ConfluentApi implements RegistryClientFacade {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final HttpClient HTTP = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

    private final String url;

    ConfluentApi(String url) {
        this.url = url;
    }

    @Override
    public String getSchemaByContentId(Long id) {
        return byId(id).get("schema").asText();
    }

    @Override
    public String getSchemaByGlobalId(long id, boolean dereferenced) {
        return getSchemaByContentId(id);
    }

    @Override
    public String getSchemaByGAV(String group, String subject, String version) {
        return byVersion(subject, version).get("schema").asText();
    }

    @Override
    public String getSchemaByContentHash(String hash) {
        throw new UnsupportedOperationException("Confluent's API has no content hashes");
    }

    @Override
    public List<RegistryArtifactReference> getReferencesByContentId(long id) {
        return references(byId(id));
    }

    @Override
    public List<RegistryArtifactReference> getReferencesByGlobalId(long id) {
        return references(byId(id));
    }

    @Override
    public List<RegistryArtifactReference> getReferencesByGAV(String group, String subject, String version) {
        return references(byVersion(subject, version));
    }

    @Override
    public List<RegistryArtifactReference> getReferencesByContentHash(String hash) {
        throw new UnsupportedOperationException("Confluent's API has no content hashes");
    }

    @Override
    public List<RegistryVersionCoordinates> searchVersionsByContent(
            String schema, String type, ArtifactReference artifact, boolean canonical) {
        String path = subjectPath(artifact.getArtifactId()) + "?normalize=" + canonical;
        return List.of(coordinates(post(path, Map.of("schemaType", type, "schema", schema))));
    }

    @Override
    public RegistryVersionCoordinates createSchema(String type, String group, String subject, String version,
            String ifExists, boolean canonical, String schema, Set<RegistryArtifactReference> references) {
        // The order of references is part of a schema's identity.
        List<Map<String, ?>> listed = references.stream()
                .sorted(Comparator.comparing(RegistryArtifactReference::getName))
                .<Map<String, ?>>map(reference -> Map.of(
                        "name", reference.getName(),
                        "subject", reference.getArtifactId(),
                        "version", Integer.valueOf(reference.getVersion())))
                .toList();
        String path = subjectPath(subject) + "/versions?normalize=" + canonical;
        return coordinates(post(path, Map.of("schemaType", type, "schema", schema, "references", listed)));
    }

    @Override
    public RegistryVersionCoordinates getVersionCoordinatesByGAV(String group, String subject, String version) {
        return coordinates(byVersion(subject, version));
    }

    @Override
    public Object getClient() {
        return HTTP;
    }

    private JsonNode byId(long id) {
        return send(request("/schemas/ids/" + id));
    }

    private JsonNode byVersion(String subject, String version) {
        return send(request(subjectPath(subject) + "/versions/" + (version == null ? "latest" : version)));
    }

    private static String subjectPath(String subject) {
        return "/subjects/" + URLEncoder.encode(subject, StandardCharsets.UTF_8).replace("+", "%20");
    }

    private static RegistryVersionCoordinates coordinates(JsonNode found) {
        long id = found.get("id").asLong();
        return RegistryVersionCoordinates.create(
                id, id, "default", found.get("subject").asText(), found.get("version").asText());
    }

    private static List<RegistryArtifactReference> references(JsonNode schema) {
        List<RegistryArtifactReference> references = new ArrayList<>();
        for (JsonNode reference : schema.path("references")) {
            references.add(RegistryArtifactReference.builder()
                    .name(reference.get("name").asText())
                    .artifactId(reference.get("subject").asText())
                    .version(reference.get("version").asText())
                    .build());
        }
        return references;
    }

    private JsonNode post(String path, Map<String, ?> body) {
        return send(request(path)
                .header("Content-Type", "application/vnd.schemaregistry.v1+json")
                .POST(HttpRequest.BodyPublishers.ofString(JSON.valueToTree(body).toString())));
    }

    private HttpRequest.Builder request(String path) {
        return HttpRequest.newBuilder(URI.create(url + path));
    }

    private static JsonNode send(HttpRequest.Builder request) {
        try {
            HttpResponse<String> response = HTTP.send(request.build(), HttpResponse.BodyHandlers.ofString());
            if (response.statusCode() != 200) {
                throw new IllegalStateException(response.body());
            }
            return JSON.readTree(response.body());
        } catch (IOException | InterruptedException error) {
            throw new IllegalStateException(error);
        }
    }
}
