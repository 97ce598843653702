// The serializers' protocol of ../../README.md.

import process from "node:process";
import { createInterface } from "node:readline";

/**
 * @typedef {object} Request
 * @property {"write" | "read"} verb
 * @property {string} registry
 * @property {string} [login]
 * @property {string} topic
 * @property {"AVRO" | "JSON" | "PROTOBUF"} format
 * @property {string} file
 * @property {{ name: string, subject: string, version: number }[]} references
 * @property {string} descriptors
 * @property {string} message
 * @property {"register" | "look-up" | "latest" | "header"} mode
 * @property {any} value
 * @property {string} bytes
 * @property {Record<string, string>} headers
 */

/**
 * Answers requests until standard input ends.
 * @param {Record<Request["verb"], (request: Request) => Promise<object>>} verbs
 */
export async function serve(verbs) {
  for await (const line of createInterface({ input: process.stdin })) {
    /** @type {Request} */
    const request = JSON.parse(line);
    const answer = await verbs[request.verb](request).catch((error) => {
      console.error(error);
      return { error: String(error) };
    });
    console.log(JSON.stringify(answer));
  }
}
