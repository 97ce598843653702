// Logins, rights, and the pages of users, ACLs and quotas.

import assert from "node:assert/strict";
import { fill, press, scene, sendFormsTwice, shows } from "./scene.js";
import { ADMIN_PASSWORD } from "./stage.js";

/** @typedef {import("playwright-core").Page} Page */

/** @type {(page: Page, user: string, password: string) => Promise<void>} */
async function logIn(page, user, password) {
  await fill(page, { user, password });
  await Promise.all([page.waitForEvent("load"), press(page, "Log in")]);
}

scene("a form whose login has expired does nothing, and comes back filled in", async (stage, page) => {
  await stage.securedDev("--topic=orders:1");
  await stage.serve("console", "--login-lifetime-ms=20000", "--log-level=error");
  await page.goto(`${stage.url}/topics/orders/produce`);
  await logIn(page, "admin", ADMIN_PASSWORD);
  await fill(page, { value: "apples" });
  const watcher = await page.context().newPage();
  await watcher.goto(stage.url);
  await watcher.locator(".login").waitFor({ timeout: 60000 });

  await page.getByRole("button", { name: "Produce" }).click();
  await shows(page, "#notice", "Nothing was done");
  assert.equal(await stage.read("orders"), "");
  await logIn(page, "admin", ADMIN_PASSWORD);
  assert.equal(await page.locator("[name=value]").inputValue(), "apples");
  await page.getByRole("button", { name: "Produce" }).click();
  await shows(page, "#notice", "The record was written");
  assert.equal(await stage.read("orders"), "apples\n");
});

scene(
  "a login ends for good, never acts for another, and wrong passwords are slowed",
  async (stage, page) => {
    await stage.securedDev("--topic=orders:1");
    await stage.run(["users", "--create=ann"], "first\n");
    await page.goto(`${stage.url}/create-topic?name=anns`);
    await logIn(page, "ann", "first");
    const other = await page.context().newPage();
    await other.goto(`${stage.url}/login?next=/users`);
    await logIn(other, "admin", ADMIN_PASSWORD);
    await press(page, "Create");
    await shows(page, "#notice", "Nothing was done");
    assert.doesNotMatch(await stage.run(["topics", "--list"]), /anns/);

    await press(page, "Log out");
    await page.goto(`${stage.url}/create-topic`);
    await logIn(page, "ann", "first");
    for (const password of ["second", "first"])
      await stage.run(["users", "--set-password=ann"], `${password}\n`);
    await press(page, "Topics");
    await shows(page, "h1", "Log in");

    const isSlowed = () => page.locator("#notice", { hasText: "too many wrong passwords" }).isVisible();
    let guesses = 0;
    for (; guesses < 12 && !(await isSlowed()); guesses++) await logIn(page, "ann", `guess ${guesses}`);
    assert.ok(guesses > 5 && (await isSlowed()));
  },
);

scene("users, ACLs and quotas are managed, and a user with few rights is told so", async (stage, page) => {
  await stage.securedDev("--topic=orders:1", "--topic=payroll:1");
  for (const topic of ["orders", "payroll"]) stage.consumer(topic, "billing");
  await sendFormsTwice(page);
  await page.goto(`${stage.url}/users`);
  await logIn(page, "admin", ADMIN_PASSWORD);
  for (const name of ["ann", "bob"]) {
    await press(page, "Create a user");
    await fill(page, { name, password: "first", "password-again": "first" });
    await press(page, "Create the user");
    await shows(page, "#notice", "The user was created");
  }
  const inRow = (/** @type {string} */ hasText, /** @type {string} */ name) =>
    page.locator("tr", { hasText }).getByRole("link", { name }).click();
  await inRow("ann", "Set password");
  await fill(page, { password: "second", "password-again": "second" });
  await press(page, "Set the password");
  await shows(page, "#notice", "The password was set");
  await inRow("bob", "Delete");
  await fill(page, { confirm: "bob" });
  await press(page, "Delete the user");
  await shows(page, "#notice", "The user was deleted");

  await press(page, "ACLs");
  for (const [resource, name] of [
    ["Topic", "orders"],
    ["Group", "billing"],
    ["Topic", "payroll"],
  ]) {
    await press(page, "Create ACLs");
    await fill(page, { principal: "User:ann", name });
    await page.getByLabel("Resource type").selectOption(resource);
    await page.getByLabel("Describe", { exact: true }).check();
    await press(page, "Create the ACLs");
    await shows(page, "td", `${resource} ${name}`);
  }
  await inRow("payroll", "Delete");
  await press(page, "Delete the ACL");
  await shows(page, "#notice", "The ACL was deleted");

  await press(page, "Quotas");
  await press(page, "Set a quota");
  await fill(page, { user: "ann", producer_byte_rate: "1,048,576" });
  await press(page, "Save the quota");
  await shows(page, "tbody", /ann\s*–\s*1,048,576\s*Not set/);
  assert.match(
    await stage.run(["configs", "--describe", "--entity-type=users"]),
    /'ann' are producer_byte_rate=1048576/,
  );

  await press(page, "Log out");
  await logIn(page, "ann", "second");
  await press(page, "billing");
  await shows(page, ".callout", "You see only part of this group");
  await shows(page, ".member", "Reads topics that you may not see");
  await page.locator(".member .cell").waitFor();
  await shows(page, "#outlook", "Partly hidden");
  assert.doesNotMatch(await page.locator("main").innerText(), /payroll|idle/i);
  await press(page, "Access");
  await shows(page, "h1", "Not allowed");
});

scene(
  "a login through the provider has its groups' rights, and outlasts its token and key",
  async (stage, page) => {
    const rotateKeys = await stage.provider(5);
    const provider = [
      `--oidc-issuer=${stage.issuer}`,
      "--oidc-audience=kafka",
      "--oidc-clock-skew-seconds=1",
    ];
    await stage.securedDev("--topic=orders:1", "--topic=wages:1", ...provider, "--oidc-client-id=console");
    await stage.run(["acls", "--add", "--allow-principal=Group:staff", "--operation=Read", "--topic=orders"]);

    await page.goto(`${stage.url}/login/callback?code=planted&state=planted`);
    await shows(page, "#notice", "did not begin in this browser");
    await page.goto(`${stage.url}/topics`);
    await page.getByRole("link", { name: "Log in with single sign-on" }).click();
    await fill(page, { username: "ann", password: "her password" });
    await page.getByRole("button", { name: "Sign In" }).click();
    await shows(page, "#content", "orders");
    assert.equal(page.url(), `${stage.url}/topics`);
    assert.doesNotMatch(await page.locator("#content").innerText(), /wages/);

    await rotateKeys();
    // The lifetime of a token is the condition.
    await page.waitForTimeout(7000);
    await page.goto(`${stage.url}/topics/orders`);
    await shows(page, "h1", "orders");
    await press(page, "Log out");
    await page.goto(`${stage.url}/topics`);
    await page.locator(".login").waitFor();
  },
);

scene("the audit trail is searched, and shows names as text", async (stage, page) => {
  await stage.securedDev("--topic=orders:1");
  await stage.run(["users", "--create=<b>ann"], "first\n");
  await stage.run(["topics", "--delete", "--topic=orders"]);
  await page.goto(`${stage.url}/audit`);
  await logIn(page, "admin", ADMIN_PASSWORD);
  while (!(await page.locator("#content").innerText()).includes("DeleteTopic Topic:orders"))
    await page.reload();
  await fill(page, { action: "createuser", principal: "User:admin" });
  await Promise.all([page.waitForEvent("load"), press(page, "Search")]);
  await shows(page, "tbody", "CreateUser User:<b>ann");
  assert.equal(await page.locator("tbody tr").count(), 1);
});
