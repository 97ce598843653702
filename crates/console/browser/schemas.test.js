// Records that have schemas, and the pages of subjects.

import assert from "node:assert/strict";
import { buffer } from "node:stream/consumers";
import { fill, lines, press, scene, shows } from "./scene.js";
import { ADMIN_PASSWORD } from "./stage.js";

/** @typedef {import("playwright-core").Page} Page */

const BUYER = { type: "record", name: "Buyer", fields: [{ name: "name", type: "string" }] };
const COUNT = { name: "count", type: "long" };
const NOTE = { name: "note", type: "string", default: "", doc: "<script>alert(1)</script>" };

/** @type {(...fields: object[]) => object} */
const order = (...fields) => ({ type: "record", name: "Order", fields });

/**
 * @param {string} registry
 * @param {string} subject
 * @param {unknown} schema
 * @param {object[]} references
 */
async function register(registry, subject, schema, references = []) {
  const response = await fetch(`${registry}/subjects/${encodeURIComponent(subject)}/versions`, {
    method: "POST",
    headers: {
      "content-type": "application/json",
      authorization: `Basic ${btoa(`admin:${ADMIN_PASSWORD}`)}`,
    },
    body: JSON.stringify({ schema: JSON.stringify(schema), references }),
  });
  const answer = await response.json();
  assert.ok(response.ok, answer.message);
  return answer.guid;
}

/** @type {(page: Page, fields: Record<string, string>) => Promise<number>} */
async function search(page, fields) {
  await fill(page, { partition: "", key: "", text: "", field: "", ...fields });
  await Promise.all([page.waitForEvent("load"), press(page, "Show")]);
  return page.locator(".record").count();
}

scene("JSON is encoded, shown and searched, and leads to its schema and its changes", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  const registry = `${stage.url}/registry`;
  const buyer = { name: "buyer", type: "Buyer" };
  const references = [{ name: "Buyer", subject: "shop/<b>buyer</b>", version: 1 }];
  await register(registry, references[0].subject, BUYER);
  await register(registry, "orders-key", "string");
  await register(registry, "orders-value", order(buyer, COUNT), references);
  const line = (/** @type {number} */ count) => `"k${count}"\t{"buyer":{"name":"Bob"},"count":${count}}`;
  await stage.run(["produce", "--topic=orders", "--property=parse.key=true"], lines(120, line));
  await stage.run(["produce", "--topic=orders", "--raw"], "\0\0\0\0\x03\x7e\n");
  await register(registry, "orders-value", order(buyer, COUNT, NOTE), references);

  await page.goto(`${stage.url}/topics/orders/produce`);
  await fill(page, { key: '"ann"', value: '{"buyer": {"name": "Ann"},\n"count": "two"}' });
  await page.getByRole("button", { name: "Produce" }).click();
  await shows(page, "#notice", /does not fit version 2 of orders-value.*count/);
  await fill(page, { value: '{"buyer": {"name": "Ann"},\n"count": 2}' });
  await page.getByRole("button", { name: "Produce" }).click();
  await shows(page, ".record:first-child pre", '"name": "Ann"');
  await shows(page, ".record:nth-child(2)", "Not decoded: it does not fit schema 3");

  assert.equal(await search(page, { field: "count=2" }), 2);
  assert.equal(await search(page, { text: '"count": 11' }), 11);
  assert.equal(await search(page, { key: "k7" }), 1);
  assert.equal(await search(page, { field: "buyer.name=Ann" }), 1);
  await press(page, "Partition 0, offset 121");
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, "Download the value")]);
  assert.equal(String(await buffer(await download.createReadStream())), "\0\0\0\0\x04\x06Ann\x04\0");

  await press(page, "Avro schema 4");
  await shows(page, "h2", "Version 2");
  await shows(page, "p", "compatibility BACKWARD");
  await shows(page, ".diff ins", NOTE.doc);
  await fill(page, { against: "2", version: "1" });
  await press(page, "Compare");
  await shows(page, ".diff del", NOTE.doc);
  await press(page, references[0].subject);
  await shows(page, "#schema", '"name": "Buyer"');

  await press(page, "Schemas");
  await page.getByLabel("Find a subject").fill("KEY");
  await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
  assert.deepEqual(await page.locator("td.name").allTextContents(), ["orders-key"]);
  await page.goto(`${stage.url}/topics/orders/schemas`);
  assert.deepEqual(await page.locator("td.name").allTextContents(), ["orders-key", "orders-value"]);
});

for (const isOutside of [false, true]) {
  const whose = isOutside ? "an outside registry's" : "the cluster's";
  scene(`a visitor sees only those of ${whose} schemas that their rights allow`, async (stage, page) => {
    const flags = ["--data-dir=outside", "--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0"];
    const outside = isOutside ? await stage.service("dev", ...flags) : undefined;
    await stage.securedDev("--topic=orders:1");
    const registry = `${outside ? `http://${outside.addresses.http}` : stage.url}/registry`;
    const hidden = await register(registry, "payroll-value", BUYER);
    const visible = await register(registry, "orders-value", order(COUNT));
    const references = [{ name: "Buyer", subject: "payroll-value", version: 1 }];
    await register(registry, "orders-key", order({ name: "buyer", type: "Buyer" }), references);
    await stage.run(["produce", "--topic=orders", "--raw"], "\0\0\0\0\x01\x06Ann\n\0\0\0\0\x02\x04\n");
    await stage.run(["users", "--create=ann"], "secret\n");
    await stage.run(["acls", "--add", "--allow-principal=User:ann", "--operation=Read", "--topic=orders"]);
    if (outside) await stage.serve("console", `--registry=${registry}`, "--log-level=error");

    await page.goto(`${stage.url}/topics/orders/records`);
    await fill(page, { user: "admin", password: ADMIN_PASSWORD });
    await press(page, "Log in");
    await shows(page, ".record pre", '"name": "Ann"');
    await press(page, "Log out");
    await page.goto(`${stage.url}/topics/orders/records`);
    await fill(page, { user: "ann", password: "secret" });
    await press(page, "Log in");
    await shows(page, ".record pre", '"count": 2');
    await shows(page, ".record:nth-child(2)", "schema 1 may not be read");
    assert.equal(await search(page, { field: "name=Ann" }), 0);
    await shows(page, "#undecoded", "searched only as bytes");

    await page.goto(`${stage.url}/schemas`);
    assert.deepEqual(await page.locator("td.name").allTextContents(), ["orders-key", "orders-value"]);
    for (const path of [
      "schema?id=1",
      `schema?id=${hidden}`,
      "subject?name=:.:payroll-value",
      "schema?id=3",
      "subject?name=payroll-value",
      "subject?name=orders-key",
    ]) {
      await page.goto(`${stage.url}/${path}`);
      await shows(page, "h1", "Not allowed");
    }
    await page.goto(`${stage.url}/schema?id=${visible}`);
    await shows(page, "#schema", '"name": "count"');
    if (!outside) return;
    outside.server.kill("SIGKILL");
    await page.goto(`${stage.url}/topics/orders/records`);
    await shows(page, "#undecoded", "The schemas cannot be read");
  });
}
