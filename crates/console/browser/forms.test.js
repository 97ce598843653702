// Each change happens once, and as it was previewed.

import assert from "node:assert/strict";
import { once } from "node:events";
import { fill, lines, press, scene, sendFormsTwice, shows } from "./scene.js";

const ORIGIN = ["topic=orders", "partition=0", "offset=0"].map((one) => `anabranch.dead-letter.${one}`);

scene("a topic's forms act once when they are sent twice, or sent again by a reload", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await sendFormsTwice(page);
  await page.goto(`${stage.url}/create-topic?name=dead`);
  await press(page, "Create");
  await shows(page, "#notice", "The topic was created");

  await press(page, "Produce");
  await fill(page, { value: "apples", headers: ORIGIN.join("\n") });
  await page.getByRole("button", { name: "Produce" }).click();
  await shows(page, "#notice a", "offset 0");
  assert.equal(await stage.read("dead"), "apples\n");

  await press(page, "Redrive");
  await press(page, "Redrive");
  await shows(page, "h2", "Sent 1 dead letter back");
  await page.reload();
  await shows(page, "h2", "Sent 1 dead letter back");
  assert.equal(await stage.read("orders"), "apples\n");

  await press(page, "Add partitions");
  await fill(page, { total: "40" });
  await page.getByLabel("Keys may move").check();
  await page.getByRole("button", { name: "Add partitions" }).click();
  await shows(page, "#notice", "The partitions were added");

  await press(page, "Configs");
  await fill(page, { "set.retention.ms": "5000000" });
  await press(page, "Review changes");
  await press(page, "Save");
  await shows(page, "#notice", "The configs were saved");

  await press(page, "Create lanes");
  await page.getByRole("button", { name: "Create" }).click();
  await shows(page, "#notice", "The topic was created");
  await press(page, "Delete");
  await fill(page, { confirm: "lanes.dead" });
  await press(page, "Delete the topic");
  await shows(page, "#notice", "The topic was deleted");
});

scene("a reset of a group with no members that is sent twice reports its success", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await stage.run(["produce", "--topic=orders"], lines(10, String));
  await stage.rewind("orders", "billing");
  await sendFormsTwice(page);
  await page.goto(`${stage.url}/group/reset?name=billing&to=shift&value=3`);
  await press(page, "Reset 1 offset");
  await shows(page, "#notice", "The offsets were reset");
  await shows(page, "#lag", /^7$/);
});

scene(
  "a letter that is refused is shown and passed over, and no other is sent twice",
  async (stage, page) => {
    await stage.dev("--topic=orders:1", "--topic=dead:1");
    await stage.run(["topics", "--create", "--topic=keyed", "--config=cleanup.policy=compact"]);
    const letter = (/** @type {string} */ topic, /** @type {number} */ number) =>
      `${ORIGIN.join().replace("orders", topic).replaceAll("=", ":")}\t${number}\n`;
    await stage.run(
      ["produce", "--topic=dead", "--property=parse.headers=true"],
      ["orders", "keyed", "orders"].map(letter).join(""),
    );
    await page.goto(`${stage.url}/topics/dead/redrive`);
    await press(page, "Redrive");
    await shows(page, "#obstacle", "The letter at dead-0 offset 1 cannot be sent");
    await press(page, "Pass over it");
    await page.getByLabel("Pass over 1 record").check();
    await press(page, "Redrive");
    await shows(page, "main", "It passed over 1 record");
    assert.equal(await stage.read("orders"), "0\n2\n");
  },
);

scene("a running group's forms act once when they are sent twice", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await stage.run(["produce", "--topic=orders"], lines(10, String));
  [1, 2].forEach(() => stage.consumer("orders", "billing"));
  await sendFormsTwice(page);
  await page.goto(stage.url);
  await press(page, "billing");
  await shows(page, "#outlook", "Caught up");
  await press(page, "Pause the group");
  await shows(page, "#notice", "The group was paused");

  await press(page, "Reset offsets");
  await page.getByLabel("Move to").selectOption("shift");
  await fill(page, { value: "-3" });
  await press(page, "Preview");
  await press(page, "Reset 1 offset");
  await shows(page, "#notice", "The offsets were reset");
  await shows(page, "#lag", /^3$/);

  await page.getByRole("button", { name: "Resume", exact: true }).click();
  await shows(page, "#notice", "The group was resumed");
  await press(page, "Turn on lanes");
  await shows(page, "#notice", "Lanes are on");
});

scene("a record that fails in the SDK's handler is found, and redriven as previewed", async (stage, page) => {
  await stage.dev("--topic=numbers:1", "--topic=numbers.dead:1");
  await page.goto(`${stage.url}/topics/numbers.dead/records?from=tail`);
  const handler = stage.handler();
  await stage.run(["produce", "--topic=numbers"], "1\nseven\n");
  await shows(page, ".record", /seven[^]*invalid digit/);
  await press(page, "Redrive");
  await shows(page, "h2", "1 dead letter to send back");

  await stage.run(["produce", "--topic=numbers"], "eight\n");
  await stage.run(["consume", "--topic=numbers.dead", "--from-beginning", "--max-messages=2"]);
  handler.kill("SIGINT");
  await once(handler, "exit");
  await press(page, "Redrive");
  await shows(page, "h2", "Sent 1 dead letter back");
  assert.equal(await stage.read("numbers"), "1\nseven\neight\nseven\n");
});

scene("a review of configs is refused once they have changed", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await page.goto(`${stage.url}/topics/orders/configs`);
  await fill(page, { "set.retention.ms": "5000000" });
  await press(page, "Review changes");
  await shows(page, "h2", "Save these changes?");
  await stage.run(["configs", "--alter", "--topic=orders", "--add-config=retention.ms=9000000"]);
  await press(page, "Save");
  await shows(page, "#notice", "Nothing was changed");
  await shows(page, "tbody", /retention.ms\s+9000000\s+5000000/);
});

scene("the second click of a double click confirms nothing on the next page", async (stage, page) => {
  await stage.dev("--topic=orders:1");
  await page.goto(`${stage.url}/topics/orders/configs`);
  await fill(page, { "set.retention.ms": "1000" });
  await press(page, "Review changes");
  const save = page.getByRole("button", { name: "Save" });
  // Restarting the animation brings back the page's first moment, so that the test does not race against it.
  const isHit = await save.evaluate((button) => {
    button.scrollIntoView();
    const { x, y, width, height } = button.getBoundingClientRect();
    const hit = () => document.elementFromPoint(x + width / 2, y + height / 2) === button;
    button.style.animationName = "none";
    const later = hit();
    button.style.animationName = "";
    return { atOnce: hit(), later };
  });
  assert.deepEqual(isHit, { atOnce: false, later: true });
});

scene(
  "a reset to a time covers partitions with no commit, and offsets are carried over only once",
  async (stage, page) => {
    await stage.dev("--topic=orders:2");
    for (const partition of [0, 1])
      await stage.run(["produce", "--topic=orders", `--partition=${partition}`], lines(10, String));
    await stage.rewind("orders:0", "billing");
    await page.goto(`${stage.url}/group/reset?name=billing&to=time&value=1000000000000`);
    await press(page, "Reset 2 offsets");
    await shows(page, "#lag", /^20$/);

    await page.goto(`${stage.url}/topics/orders`);
    await press(page, "Create lanes");
    await page.getByRole("button", { name: "Create" }).click();
    await shows(page, "#notice", "The topic was created");
    const carry = `${stage.url}/group/reset?name=billing&topic=lanes.orders&to=topic&value=orders`;
    await page.goto(carry);
    await press(page, "Reset 32 offsets");
    await shows(page, "#notice", "The offsets were reset");
    await page.goto(carry);
    await shows(page, "#notice", "has no offsets");
    assert.equal(await page.locator("#preview").count(), 0);
  },
);
