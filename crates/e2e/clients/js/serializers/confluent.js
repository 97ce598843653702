// Drives Confluent's JavaScript serializers.

import { Buffer } from "node:buffer";
import { readFileSync } from "node:fs";
import {
  create,
  createFileRegistry,
  createMutableRegistry,
  fromBinary,
  fromJson,
  toJson,
} from "@bufbuild/protobuf";
import { FileDescriptorSetSchema } from "@bufbuild/protobuf/wkt";
import confluent from "@confluentinc/schemaregistry";
import { serve } from "./protocol.js";

/** @import { Request } from "./protocol.js" */

const { VALUE } = confluent.SerdeType;

/** @param {Request} request */
function connect({ registry, login }) {
  return new confluent.SchemaRegistryClient({
    baseURLs: [registry],
    basicAuthCredentials: login ? { credentialsSource: "USER_INFO", userInfo: login } : undefined,
  });
}

/** @param {Request} request */
function generatedCode({ descriptors, message }) {
  const files = createFileRegistry(fromBinary(FileDescriptorSetSchema, readFileSync(descriptors)));
  const type = files.getMessage(message);
  if (!type) throw new Error(`there is no ${message}`);
  return type;
}

/**
 * @param {Request} request
 * @param {Record<string, Buffer>} headers
 */
async function serialize(request, headers) {
  const { topic, format, mode, value } = request;
  const client = connect(request);
  const registers = mode === "register" || mode === "header";
  const settings = mode === "header" ? { schemaIdSerializer: confluent.HeaderSchemaIdSerializer } : {};
  if (format === "PROTOBUF") {
    const type = generatedCode(request);
    const serializer = new confluent.ProtobufSerializer(client, VALUE, {
      ...settings,
      registry: createMutableRegistry(type),
      autoRegisterSchemas: registers,
      useLatestVersion: mode === "latest",
    });
    return serializer.serialize(topic, fromJson(type, value), headers);
  }
  // These two serializers take no schema, so a program registers its own first.
  const subject = `${topic}-value`;
  const schema = {
    schemaType: format,
    schema: readFileSync(request.file, "utf8"),
    references: request.references,
  };
  if (registers) await client.register(subject, schema);
  const choice =
    mode === "look-up" ? { useSchemaId: await client.getId(subject, schema) } : { useLatestVersion: true };
  const Serializer = format === "AVRO" ? confluent.AvroSerializer : confluent.JsonSerializer;
  return new Serializer(client, VALUE, { ...settings, ...choice }).serialize(topic, value, headers);
}

await serve({
  async write(request) {
    /** @type {Record<string, Buffer>} */
    const headers = {};
    const bytes = await serialize(request, headers);
    const inHex = Object.entries(headers).map(([name, data]) => [name, data.toString("hex")]);
    return { bytes: bytes.toString("hex"), headers: Object.fromEntries(inHex) };
  },

  async read(request) {
    const Deserializer = {
      AVRO: confluent.AvroDeserializer,
      JSON: confluent.JsonDeserializer,
      PROTOBUF: confluent.ProtobufDeserializer,
    }[request.format];
    const headers = Object.entries(request.headers).map(([name, hex]) => [name, Buffer.from(hex, "hex")]);
    const deserializer = new Deserializer(connect(request), VALUE, {});
    const bytes = Buffer.from(request.bytes, "hex");
    const value = await deserializer.deserialize(request.topic, bytes, Object.fromEntries(headers));
    if (request.format !== "PROTOBUF") return { value };
    // The message has the writer's type, which may lack fields of the program's.
    const type = generatedCode(request);
    const message = create(type, { ...value, $typeName: undefined });
    return { value: toJson(type, message, { useProtoFieldName: true }) };
  },
});
