// Writing, searching and tailing records.

import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import { fill, lines, press, scene, shows } from "./scene.js";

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
  assert.equal(await stage.read("orders"), '{"apples":2}\n');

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

scene("what the console prints can be pasted back, and no field is ignored", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await stage.run(["produce", "--topic=orders"], lines(1300, String));
  await stage.run(["produce", "--topic=orders"], '{"apples":[1,2]}\n');
  await page.goto(`${stage.url}/topics/orders/records`);
  const newest = page.locator(".record").first();
  const time = await newest.locator(".about span").first().innerText();
  const indented = await newest.locator("pre").innerText();

  await fill(page, { at: "1,200" });
  await press(page, "Show");
  await page.locator("#notice").waitFor();
  await page.getByLabel("From").selectOption("offset");
  await press(page, "Show");
  await shows(page, ".record:first-child", "offset 1200");

  await page.getByLabel("From").selectOption("time");
  await fill(page, { at: time, text: indented });
  await press(page, "Show");
  await shows(page, ".record:only-child", "offset 1300");
  await press(page, "Partition 0, offset 1300");
  const [download] = await Promise.all([page.waitForEvent("download"), page.getByText("Download").click()]);
  assert.equal(await text(await download.createReadStream()), '{"apples":[1,2]}');
});

scene(
  "a search covers a topic of many partitions, and a tail says when its topic is made again",
  async (stage, page) => {
    await stage.dev("--topic=orders:300", "--topic=small:1");
    await stage.run(["produce", "--topic=orders", "--partition=299"], "needle\n");
    await page.goto(`${stage.url}/topics/orders/records?text=needle`);
    await shows(page, ".record", "Partition 299, offset 0");

    await page.goto(`${stage.url}/topics/small/records?from=tail`);
    await shows(page, "#pulse", /^Live/);
    await stage.run(["topics", "--delete", "--topic=small"]);
    await stage.run(["topics", "--create", "--topic=small"]);
    await shows(page, "#stale", "again");
    await shows(page, "#pulse", "Not live");
  },
);
