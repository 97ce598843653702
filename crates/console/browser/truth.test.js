// What is shown when the truth is awkward: a hung member, lost records, a past, and long lists.

import assert from "node:assert/strict";
import { fill, lines, press, scene, sendFormsTwice, shows } from "./scene.js";

scene("a member that hangs before its first commit is not taken to have caught up", async (stage, page) => {
  await stage.dev("--topic=orders:2");
  await stage.run(["produce", "--topic=orders", "--partition=0"], `${"x".repeat(500000)}\n`);
  await stage.rewind("orders:1", "billing");
  // Our own consumer would commit its starting position.
  stage.javaConsumer("orders", "billing", "--command-property=enable.auto.commit=false");
  await page.goto(`${stage.url}/group?name=billing`);
  await shows(page, "#outlook", "Partly uncommitted");
  await shows(page, ".callout", "Nothing is committed for orders-0");
});

scene("a member that hangs is shown as stuck, and its record can be skipped", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  // Its output is never read, so it hangs on the first record, which is larger than a pipe.
  await stage.run(["produce", "--topic=orders"], `${"x".repeat(500000)}\nsecond\n`);
  await stage.rewind("orders", "billing");
  stage.consumer("orders", "billing");
  await sendFormsTwice(page);
  await page.goto(`${stage.url}/group?name=billing`);
  await page.locator(".member .cell").waitFor();
  await shows(page, "#outlook", "Stuck");
  await press(page, "See the record");
  await shows(page, ".record", "Partition 0, offset 0");
  await press(page, "Skip the record");
  await shows(page, "#notice", "The record was skipped");
  await shows(page, "#lag", /^[01]$/);
});

scene(
  "records that were deleted unread are counted apart, as the command counts them",
  async (stage, page) => {
    await stage.dev("--topic=orders:1");
    await stage.run(["produce", "--topic=orders"], lines(100, String));
    await stage.rewind("orders", "billing");
    await stage.run(["topics", "--delete-records", "--topic=orders", "--partition=0", "--before-offset=60"]);
    await page.goto(`${stage.url}/group?name=billing`);
    await shows(page, "#standing", /40\s*records not committed, and 60 deleted unread/);
    await shows(page, "#outlook", "Missed records");
    await shows(page, ".callout", "Records of orders-0 were deleted unread");
    assert.match(
      await stage.run(["groups", "--describe", "--group=billing"]),
      /lag 40 records, .*, and 60 deleted unread/,
    );
  },
);

scene("lag and rates have a chart when their pages are first opened", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await stage.run(["produce", "--topic=orders"], lines(90, String));
  await stage.rewind("orders", "billing");
  const firstSight = async (/** @type {string} */ path) => (await page.goto(stage.url + path))?.text();
  assert.match((await firstSight("/topics/orders")) ?? "", /180 records a minute[^]*class="plot"/);

  // The coordinator has samples after 20 seconds. A new console has none of its own.
  await page.goto(`${stage.url}/group?name=billing`);
  await shows(page, "figcaption", /[2-5]\d s ago/);
  await page.goto("about:blank");
  await stage.serve("console", "--log-level=error");
  assert.match((await firstSight("/group?name=billing")) ?? "", /90 records[^]*class="plot"/);
});

scene("lists sort by a column and filter, with live groups first", async (stage, page) => {
  await stage.dev("--topic=orders:1", "--topic=idle:2", "--topic=wide:5");
  await stage.run(["produce", "--topic=orders"], lines(10, String));
  await stage.rewind("orders", "abandoned");
  await stage.rewind("idle", "finished");
  stage.consumer("wide", "running");
  const lists = (/** @type {string[]} */ ...names) =>
    shows(page, "tbody", new RegExp(`^\\s*${names.join("[^]*")}`));
  await page.goto(stage.url);
  await lists("running", "abandoned", "finished");
  await press(page, "Lag");
  await lists("abandoned", "finished");
  await press(page, "Group");
  await shows(page, "[aria-sort=ascending]", "Group");
  await press(page, "Group");
  await lists("running", "finished", "abandoned");
  await page.getByLabel("Which groups").selectOption("empty");
  await fill(page, { search: "FIN" });
  await press(page, "Filter");
  await shows(page, "tbody tr:only-child", "finished");

  await press(page, "Topics");
  await press(page, "Partitions");
  await lists("wide", "idle", "orders");
  await press(page, "Size");
  await lists("orders", "idle", "wide");
});
