// Drives KafkaJS's client of the registry.

import { Buffer } from "node:buffer";
import { readFileSync } from "node:fs";
import { SchemaRegistry, SchemaType } from "@kafkajs/confluent-schema-registry";
import { serve } from "./protocol.js";

/** @import { Request } from "./protocol.js" */

/** @param {Request} request */
function connect({ registry, login }) {
  const [username, ...password] = login?.split(":") ?? [];
  const auth = login ? { username, password: password.join(":") } : undefined;
  return new SchemaRegistry({ host: registry, auth });
}

/**
 * @param {SchemaRegistry} registry
 * @param {Request} request
 */
async function findId(registry, { topic, format, file, references, mode, login }) {
  const subject = `${topic}-value`;
  /** @type {any} */
  const schema = { type: SchemaType[format], schema: readFileSync(file, "utf8"), references };
  if (mode === "latest") return registry.getLatestSchemaId(subject);
  if (mode === "look-up") return registry.getRegistryIdBySchema(subject, schema);
  // By default it also sets a new subject's compatibility level, which takes more than the right to write.
  const options = login ? { subject, updateConfig: false } : { subject };
  return (await registry.register(schema, options)).id;
}

await serve({
  async write(request) {
    const registry = connect(request);
    const bytes = await registry.encode(await findId(registry, request), request.value);
    return { bytes: bytes.toString("hex"), headers: {} };
  },

  async read(request) {
    return { value: await connect(request).decode(Buffer.from(request.bytes, "hex")) };
  },
});
