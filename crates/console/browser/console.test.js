// What only a browser shows. The tests over plain HTTP are in crates/e2e/tests/e2e/console.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch, onStage } from "./stage.js";

/** @typedef {import("playwright-core").Page} Page */

const browser = await launch();
after(() => browser.close());

/** @type {(name: string, body: Parameters<typeof onStage>[1]) => void} */
const scene = (name, body) => void test(name, () => onStage(browser, body));

/** @type {(page: Page, selector: string, hasText: string | RegExp) => Promise<void>} */
const shows = (page, selector, hasText) => page.locator(selector, { hasText }).first().waitFor();

/** @type {(page: Page, name: string) => Promise<void>} */
const press = (page, name) =>
  page
    .getByRole("button", { name })
    .or(page.getByRole("link", { name, exact: true }))
    .click();

/** @type {(count: number, line: (number: number) => string) => string} */
const lines = (count, line) => Array.from({ length: count }, (_, number) => `${line(number)}\n`).join("");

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

scene("a topic is created by keyboard, written to, and tailed", async (stage, page) => {
  await stage.dev();
  await page.goto(stage.url);
  await shows(page, "h2", "No groups yet");
  await page.getByRole("link", { name: "Create a topic" }).press("Enter");
  await page.locator("[name=name]:focus").waitFor();
  await page.keyboard.type("orders");
  await page.keyboard.press("Tab");
  await page.keyboard.type("2\n");
  await shows(page, "td", "orders-1");

  await press(page, "Produce");
  await page.getByLabel("Key", { exact: true }).fill("alice");
  await page.locator("[name=value]").fill('{"apples":2}');
  await page.getByRole("button", { name: "Produce" }).click();
  await shows(page, "#notice", "The record was written");
  assert.equal(await page.locator(".record pre").textContent(), '{\n  "apples": 2\n}');
  assert.equal(
    await stage.run(["consume", "--topic=orders", "--from-beginning", "--exit-at-end"]),
    '{"apples":2}\n',
  );

  await page.getByLabel("Partition").fill("");
  await page.getByLabel("From").selectOption("tail");
  await press(page, "Show");
  await shows(page, "#pulse", /^Live/);
  for (const [partition, value] of ["pears", "plums"].entries()) {
    await stage.run(["produce", "--topic=orders", `--partition=${partition}`], `${value}\n`);
    await shows(page, ".record:first-child", value);
  }
  await page.locator("#pulse").press("Enter");
  await shows(page, "#pulse", "Paused");
  await stage.run(["produce", "--topic=orders"], "figs\n");
  assert.equal(await page.locator(".record").count(), 3);
  await page.locator("#pulse").press("Enter");
  await shows(page, ".record:first-child", "figs");
  await shows(page, "#pulse", /^Live/);
});

scene("a form that is sent twice, or sent again by a reload, acts once", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  // The console gets each form twice, and the browser sees only the second answer, as after a double click.
  await page.route("**/*", async (route) => {
    if (route.request().method() === "POST") await route.fetch({ maxRedirects: 0 });
    await route.continue();
  });
  await page.setViewportSize({ width: 375, height: 667 });
  await page.goto(`${stage.url}/create-topic?name=dead`);
  await press(page, "Create");
  await shows(page, "#notice", "The topic was created");

  await press(page, "Produce");
  const origin = ["topic=orders", "partition=0", "offset=0"].map((one) => `anabranch.dead-letter.${one}`);
  await page.locator("[name=value]").fill("apples");
  await page.locator("[name=headers]").fill(origin.join("\n"));
  await page.getByRole("button", { name: "Produce" }).click();
  await shows(page, "#notice a", "Partition 0, offset 0");
  assert.equal(await page.locator(".record").count(), 1);

  await press(page, "Redrive");
  await press(page, "Redrive");
  await shows(page, "h2", "Sent 1 dead letter back");
  await page.reload();
  await shows(page, "h2", "Sent 1 dead letter back");
  assert.equal(
    await stage.run(["consume", "--topic=orders", "--from-beginning", "--exit-at-end"]),
    "apples\n",
  );

  await press(page, "Delete");
  await page.locator("[name=confirm]").fill("dead");
  await press(page, "Delete the topic");
  await shows(page, "#notice", "The topic was deleted");
});

scene("a search that has used up its time stops, and keeps its place", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await page.clock.install();
  let steps = 0;
  // The search never gets to its end, and its first step takes all the time that it has.
  await page.route(/text=needle/, async (route) => {
    const response = await route.fetch();
    if (route.request().resourceType() === "fetch") await page.clock.fastForward(20000);
    const rest = `id="rest" data-next="?text=needle&step=${++steps}"`;
    await route.fulfill({ response, body: (await response.text()).replace('id="rest"', rest) });
  });
  await page.goto(`${stage.url}/topics/orders/records?text=needle`);
  await page.locator("#pulse").waitFor({ state: "hidden" });
  assert.equal(await page.locator("#rest").getAttribute("data-next"), "?text=needle&step=2");
});

scene("a search goes on by itself to the oldest record", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await stage.run(["produce", "--topic=orders"], "needle\n" + lines(300000, String));
  let steps = 0;
  page.on("request", (request) => (steps += Number(request.resourceType() === "fetch")));
  const first = await (await page.goto(`${stage.url}/topics/orders/records?text=needle`))?.text();
  // On a busy machine it uses up its time first, and offers to go on.
  while (await page.locator("#rest[data-next]").count()) {
    await page.locator("#pulse").waitFor({ state: "hidden" });
    const next = await page.locator("#rest").getAttribute("data-next");
    if (next) await page.goto(stage.url + next);
  }
  await shows(page, "[role=status]", "Searched 300,001 of 300,001 offsets");
  assert.deepEqual(await page.locator(".record pre").allTextContents(), ["needle"]);
  assert.equal(steps > 0, first?.includes("data-next"));
});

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
  await stage.run([
    "groups",
    "--reset-offsets",
    "--group=billing",
    "--topic=orders",
    "--to-earliest",
    "--execute",
  ]);
  await page.goto(`${stage.url}/group?name=billing`);
  await shows(page, "#outlook", "Caught up");
  await produce();
  await shows(page, "#lag", "2,000");
  await shows(page, "#outlook", "Falling behind");

  // Another group has the same lag and no history, so that the rise above is no part of its trend.
  await stage.run([
    "groups",
    "--reset-offsets",
    "--group=shipping",
    "--topic=orders",
    "--to-earliest",
    "--execute",
  ]);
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

scene("a record and a group whose text is HTML show as that text", async (stage, page) => {
  const html = `"'><img src=x onerror=alert(1)><script>alert(2)</script></pre>&amp;`;
  const hasNoMarkup = async () => assert.equal(await page.locator("main :is(img, script)").count(), 0);
  await stage.dev("--topic=orders:1");
  await page.goto(`${stage.url}/topics/orders/records?from=tail&text=${encodeURIComponent(html)}`);
  const parse = ["parse.key=true", "parse.headers=true", "headers.key.separator=|"].map(
    (one) => `--property=${one}`,
  );
  await stage.run(["produce", "--topic=orders", ...parse], `${html}|${html}\t${html}\t${html}\n`);
  await page.locator(".record").waitFor();
  // As the script brought it in, and as the server sends it.
  for (let round = 0; round < 2; round++) {
    assert.deepEqual(await page.locator(".record :is(bdi, pre)").allTextContents(), [html, html, html, html]);
    assert.equal(await page.getByLabel("Contains").inputValue(), html);
    await hasNoMarkup();
    await page.reload();
  }

  await page.goto(stage.url);
  stage.consumer("orders", html, `--command-property=client.id=${html}`);
  await press(page, html);
  await shows(page, ".member small", html);
  assert.equal(await page.locator("h1 bdi").textContent(), html);
  assert.equal(await page.title(), `${html} · Anabranch`);
  await hasNoMarkup();
  await press(page, "Reset offsets");
  await shows(page, ".heading p", html);
  await hasNoMarkup();
});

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
