// A real `anabranch dev`, real clients, and headless Chromium looking at the console.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { chromium } from "playwright-core";

/** How long any wait may take. It is far above what a passing test needs. */
const DEADLINE_MS = 60000;
const BUILD = process.env.BUILD ?? "target/debug";
const KAFKA_LIBS = process.env.KAFKA_LIBS ?? "target/kafka/libs";
const PROVIDER = process.env.PROVIDER ?? "target/clients/js/provider.js";
export const ADMIN_PASSWORD = "the admin's password";

/** Playwright's own flags turn off Chromium's background networking. Root cannot use its sandbox. */
export function launch() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const names = ["chromium", "chromium-browser", "google-chrome"];
  const found = names.flatMap((name) => folders.map((folder) => join(folder, name))).find(existsSync);
  const executablePath = process.env.CHROMIUM || found;
  assert.ok(executablePath, "no Chromium is on PATH; install it, or give its path in CHROMIUM");
  const chromiumSandbox = process.getuid?.() !== 0;
  return chromium.launch({ executablePath, chromiumSandbox, args: ["--disable-gpu", "--disable-quic"] });
}

export class Stage {
  #dir = mkdtempSync(join(tmpdir(), "anabranch-console-"));
  /** @type {import("node:child_process").ChildProcess[]} */
  #children = [];
  #log = "";
  clients = "";
  url = "";
  /** That of the OIDC provider, if there is one. */
  issuer = "";
  /** @type {Record<string, string>} */
  #variables = {};

  /**
   * @param {string} program
   * @param {string[]} words
   */
  #start(program, words) {
    const child = spawn(program, words, { cwd: this.#dir, env: { ...process.env, ...this.#variables } });
    this.#children.push(child);
    return child;
  }

  /** @param {string[]} words */
  spawn(...words) {
    return this.#start(join(BUILD, "anabranch"), words);
  }

  /** The SDK's example that handles the topic `numbers`, and sends what is no number to `numbers.dead`. */
  handler() {
    return this.#start(join(BUILD, "examples/handler"), [this.clients]);
  }

  /**
   * Kafka's console consumer, with its defaults.
   * @param {string} topic
   * @param {string} group
   * @param {string[]} flags
   */
  javaConsumer(topic, group, ...flags) {
    const java = ["-XX:TieredStopAtLevel=1", "-cp", join(KAFKA_LIBS, "*")];
    const tool = ["org.apache.kafka.tools.consumer.ConsoleConsumer", `--bootstrap-server=${this.clients}`];
    return this.#start("java", [
      ...java,
      ...tool,
      `--topic=${topic}`,
      `--group=${group}`,
      "--from-beginning",
      ...flags,
    ]);
  }

  /**
   * Starts the OIDC provider, and returns a function that rotates its keys.
   * @param {number} tokenSeconds
   */
  async provider(tokenSeconds) {
    const [program, ...words] = process.env.OIDC_PROVIDER ? [process.env.OIDC_PROVIDER] : ["node", PROVIDER];
    const child = this.#start(program, [...words, String(tokenSeconds)]);
    const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
    this.issuer = (await lines.next()).value;
    this.#variables.ANABRANCH_OIDC_CLIENT_SECRET = "client-secret";
    return async () => {
      child.stdin.write("rotate\n");
      await lines.next();
    };
  }

  /**
   * Starts a server, and returns once it is ready, with the addresses that it then prints.
   * @param {string[]} words
   */
  async service(...words) {
    const server = this.spawn(...words);
    server.stderr.pipe(process.stderr);
    server.stderr.on("data", (chunk) => (this.#log += chunk));
    for await (const line of createInterface(server.stdout)) {
      /** @type {Record<string, string>} */
      const addresses = Object.fromEntries(line.split(" ").map((field) => field.split("=")));
      return { server, addresses };
    }
    assert.fail("the server ended before it was ready");
  }

  /**
   * Waits until some server has logged this.
   * @param {string} message
   */
  async logged(message) {
    const signal = AbortSignal.timeout(DEADLINE_MS);
    while (!this.#log.includes(message)) await setTimeout(20, null, { signal });
  }

  /**
   * Has later commands use this broker.
   * @param {string} address
   */
  bootstrapFrom(address) {
    this.clients = this.#variables.ANABRANCH_BOOTSTRAP_SERVER = address;
  }

  /**
   * Starts the server whose console the test looks at.
   * @param {string[]} words
   */
  async serve(...words) {
    const { server, addresses } = await this.service(...words, "--http-listen", "127.0.0.1:0");
    if (addresses.clients) this.bootstrapFrom(addresses.clients);
    this.url = `http://${addresses.http}`;
    return server;
  }

  /** @param {string[]} flags */
  dev(...flags) {
    return this.serve("dev", "--listen", "127.0.0.1:0", ...flags);
  }

  /**
   * As `dev`, with authentication. Commands then act as the admin.
   * @param {string[]} flags
   */
  async securedDev(...flags) {
    this.#variables.ANABRANCH_ADMIN_PASSWORD = ADMIN_PASSWORD;
    await this.dev("--auth", ...flags);
    Object.assign(this.#variables, { ANABRANCH_USER: "admin", ANABRANCH_PASSWORD: ADMIN_PASSWORD });
  }

  /**
   * What a topic holds, with a line for each value.
   * @param {string} topic
   */
  read(topic) {
    return this.run(["consume", `--topic=${topic}`, "--from-beginning", "--exit-at-end"]);
  }

  /**
   * Gives a group offsets at the start of a topic.
   * @param {string} topic
   * @param {string} group
   */
  rewind(topic, group) {
    return this.run([
      "groups",
      "--reset-offsets",
      `--group=${group}`,
      `--topic=${topic}`,
      "--to-earliest",
      "--execute",
    ]);
  }

  /**
   * Runs a client command to its end, and returns what it printed.
   * @param {string[]} words
   */
  async run(words, input = "") {
    const child = this.spawn(...words, "--request-timeout-ms", String(DEADLINE_MS));
    child.stdin.end(input);
    const [output, errors, [code]] = await Promise.all([
      text(child.stdout),
      text(child.stderr),
      once(child, "close"),
    ]);
    assert.equal(code, 0, errors);
    return output;
  }

  /**
   * A member of a group. It reads only as fast as its output is read.
   * @param {string} topic
   * @param {string} group
   * @param {string[]} flags
   */
  consumer(topic, group, ...flags) {
    return this.spawn("consume", "--topic", topic, "--group", group, "--from-beginning", ...flags);
  }

  async close() {
    const running = this.#children.filter((child) => child.exitCode === null && child.signalCode === null);
    await Promise.all(running.map((child) => child.kill("SIGKILL") && once(child, "exit")));
    rmSync(this.#dir, { recursive: true });
  }
}

/**
 * Runs a test with a stage and a page of its own. It fails if the page throws, breaks its content security policy,
 * opens a dialog, is wider than its window, or asks for anything outside the console and its provider.
 * @param {import("playwright-core").Browser} browser
 * @param {{ width: number, height: number }} viewport
 * @param {(stage: Stage, page: import("playwright-core").Page) => Promise<void>} body
 */
export async function onStage(browser, viewport, body) {
  const stage = new Stage();
  const page = await (await browser.newContext({ viewport })).newPage();
  /** @type {string[]} */
  const faults = [];
  page.setDefaultTimeout(DEADLINE_MS);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => (faults.push("a dialog"), dialog.dismiss()));
  page.on(
    "console",
    (message) => /Content Security Policy|is too wide/.test(message.text()) && faults.push(message.text()),
  );
  await page.addInitScript(() =>
    addEventListener("load", () => {
      if (document.documentElement.scrollWidth > innerWidth) console.error(`${location.href} is too wide`);
    }),
  );
  page.on("request", (request) => {
    const origins = [stage.url, stage.issuer].filter(Boolean).map((url) => new URL(url).origin);
    if (!origins.includes(new URL(request.url()).origin)) faults.push(request.url());
  });
  try {
    await body(stage, page);
    assert.deepEqual(faults, []);
  } catch (error) {
    console.error(`${page.url()} shows:\n${await page.locator("body").innerText()}`);
    throw error;
  } finally {
    await page.context().close();
    await stage.close();
  }
}
