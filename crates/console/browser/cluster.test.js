// What is shown when a broker, the cluster or the console is gone.

import assert from "node:assert/strict";
import { press, scene, shows } from "./scene.js";

scene(
  "the Cluster page goes through every ailing partition, though its bootstrap broker is dead",
  async (stage, page) => {
    // A lone metadata node never calls its own address in --peers.
    const quietly = ["--internal-listen=127.0.0.1:0", "--log-level=error"];
    const metadata = await stage.service(
      "metadata",
      "--id=1",
      "--data-dir=m",
      "--peers=1=127.0.0.1:0",
      "--min-brokers=2",
      ...quietly,
    );
    const joining = [`--metadata=${metadata.addresses.internal}`, ...quietly];
    const broker = (/** @type {number} */ id) =>
      stage.service("broker", `--id=${id}`, `--data-dir=b${id}`, "--listen=127.0.0.1:0", ...joining);
    const [first] = await Promise.all([broker(1), broker(2), stage.service("coordinator", ...joining)]);
    stage.bootstrapFrom(first.addresses.clients);
    await stage.run(["topics", "--create", "--topic=orders", "--partitions=110", "--replication-factor=2"]);
    await stage.serve("console");
    await stage.logged("the console has found the cluster");
    first.server.kill("SIGKILL");

    await page.goto(`${stage.url}/cluster`);
    await shows(page, ".figures", "1 of 2");
    await shows(page, "#ailing tbody tr:first-child", "orders-0");
    assert.equal(await page.locator("#ailing tbody tr", { hasText: "orders-" }).count(), 100);
    await press(page, "Next");
    await shows(page, "#ailing tbody tr:first-child", "orders-100");
    await shows(page, "#ailing tbody tr:nth-child(11)", "Internal");
  },
);

scene(
  "figures go when the cluster does, and are marked as old when the console does",
  async (stage, page) => {
    const cluster = await stage.dev("--topic=orders:1");
    const server = await stage.serve("console", "--request-timeout-ms=2000", "--log-level=error");
    await page.goto(`${stage.url}/topics`);
    await shows(page, "td", "orders");
    cluster.kill("SIGSTOP");
    await shows(page, "h1", "The cluster cannot be reached");
    await shows(page, "#pulse", "Not live");
    assert.equal(await page.locator("td").count(), 0);
    cluster.kill("SIGCONT");
    await shows(page, "td", "orders");
    await shows(page, "#pulse", /^Live/);

    server.kill("SIGKILL");
    await shows(page, "#stale", "out of date");
    await page.locator("#content.old").waitFor();
    await page.locator("#pulse").click();
    await shows(page, "#pulse", "Paused");
    assert.equal(await page.locator("#content.old, #stale:visible").count(), 2);
  },
);
