// What the pages of groups say, and what they lead to.

import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import { lines, press, scene, sendFormsTwice, shows } from "./scene.js";

/** @typedef {import("playwright-core").Page} Page */

/**
 * Waits until the members' cards hold this many partitions each, most first.
 * @param {Page} page
 * @param {number[]} shares
 */
async function owns(page, shares) {
  for (const share of new Set(shares)) {
    const has = (/** @type {number} */ cells) => `:has(.cell:nth-of-type(${cells}))`;
    const cards = page.locator(`.member${share ? has(share) : ""}:not(${has(share + 1)})`);
    await cards.nth(shares.filter((other) => other === share).length - 1).waitFor();
  }
  await page.locator(".member").nth(shares.length).waitFor({ state: "detached" });
}

scene("the picture follows a rebalance, and offers lanes to an idle member", async (stage, page) => {
  await stage.dev("--topic=orders:2");
  await page.goto(stage.url);
  const first = stage.consumer("orders", "billing");
  await press(page, "billing");
  await owns(page, [2]);
  await page.getByRole("link", { name: "Reset offsets" }).focus();
  stage.consumer("orders", "billing");
  await owns(page, [1, 1]);
  stage.consumer("orders", "billing");
  await owns(page, [1, 1, 0]);
  await shows(page, "#idle", "1 of 3 members is idle");
  assert.equal(await page.locator(":focus").textContent(), "Reset offsets");

  first.kill("SIGINT");
  await owns(page, [1, 1]);
  await page.locator("#idle").waitFor({ state: "detached" });

  stage.consumer("orders", "billing");
  await owns(page, [1, 1, 0]);
  await press(page, "Turn on lanes");
  await shows(page, "main", "Lanes are on.");
  await owns(page, [3, 3, 2]);
  await page.locator("#idle").waitFor({ state: "detached" });
});

scene("lag grows, drains, and comes back with a reset", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  const produce = () =>
    stage.run(
      ["produce", "--topic=orders"],
      lines(2000, () => "x".repeat(1000)),
    );
  await stage.rewind("orders", "billing");
  await page.goto(`${stage.url}/group?name=billing`);
  await shows(page, "#outlook", "Caught up");
  await produce();
  await shows(page, "#lag", "2,000");
  await shows(page, "#outlook", "Falling behind");

  // Another group has the same lag and no history, so that the rise above is no part of its trend.
  await stage.rewind("orders", "shipping");
  await page.goto(`${stage.url}/group?name=shipping`);
  await stage.run(["consume", "--topic=orders", "--group=shipping", "--max-messages=500"]);
  await shows(page, "#lag", "1,500");
  await shows(page, "#outlook", "No members");
  const consumer = stage.consumer("orders", "shipping");
  // At this pace the rest would take over two minutes.
  const slowly = setInterval(() => consumer.stdout.read(1000), 100).unref();
  await shows(page, "#outlook", /Drains in \d/);
  await page.locator(".standing .plot").waitFor();
  clearInterval(slowly);
  consumer.stdout.resume();
  await shows(page, "#outlook", "Caught up");

  await press(page, "Pause the group");
  await shows(page, "#outlook", "Paused");
  await press(page, "Reset offsets");
  await shows(page, ".callout", "The group has 1 member");
  await page.getByLabel("Move to").selectOption("offset");
  await page.getByLabel("Value").fill("1200");
  await press(page, "Preview");
  await shows(page, "#preview tbody", /orders-0\s+2,000\s+1,200\s+Repeats 800/);
  await page.getByLabel("Value").fill("1,300");
  await press(page, "Reset 1 offset");
  await shows(page, "#notice", "Nothing was changed");
  await shows(page, "#preview tbody", /orders-0\s+2,000\s+1,300\s+Repeats 700/);
  await press(page, "Reset 1 offset");
  await shows(page, "#lag", /^700$/);
  await page.getByRole("button", { name: "Resume", exact: true }).click();
  await shows(page, "#outlook", "Caught up");
});

scene("Java consumers can be told apart, and get lanes with no record skipped", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  const consumers = [1, 2].map(() => stage.javaConsumer("orders", "billing"));
  const outputs = consumers.map((consumer) => text(consumer.stdout));
  const produce = (/** @type {number} */ first) =>
    stage.run(
      ["produce", "--topic=orders", "--property=parse.key=true"],
      lines(500, (n) => `${n}\t${first + n}`),
    );
  await page.goto(stage.url);
  await press(page, "billing");
  await owns(page, [1, 0]);
  const names = await page.locator(".member h3").allTextContents();
  assert.equal(new Set(names).size, 2);
  await shows(page, ".member small", "127.0.0.1");
  await shows(page, ".member", "Subscribes to orders");

  await produce(0);
  await shows(page, "#partitions tbody", /orders-0\s+0\s+0 s\s+500\s+500/);
  await press(page, "Turn on lanes");
  await shows(page, "#rule code", /^console-consumer$/);
  await sendFormsTwice(page);
  await press(page, "Give these clients lanes");
  await shows(page, "#notice", "Those clients may now have lanes");
  await page.locator(".member:has(.cell)").nth(1).waitFor();
  await produce(500);
  await shows(page, "#partitions tbody", /orders-0\s+0\s+0 s\s+1,000\s+1,000/);
  consumers.forEach((consumer) => consumer.kill("SIGTERM"));
  const values = (await Promise.all(outputs)).join("").split("\n").filter(Boolean);
  assert.equal(
    values
      .map(Number)
      .sort((a, b) => a - b)
      .join("\n") + "\n",
    lines(1000, String),
  );
});
