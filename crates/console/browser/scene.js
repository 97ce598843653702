// What the browser tests share. The tests over plain HTTP are in crates/e2e/tests/e2e/console.

import { after, test } from "node:test";
import { launch, onStage } from "./stage.js";

/** @typedef {import("playwright-core").Page} Page */

const WINDOWS = { desktop: { width: 1280, height: 800 }, phone: { width: 375, height: 667 } };

const browser = await launch();
after(() => browser.close());

/**
 * A test that runs in both windows at once, each with a cluster of its own.
 * @param {string} name
 * @param {Parameters<typeof onStage>[2]} body
 */
export function scene(name, body) {
  void test(name, { concurrency: true }, async (context) => {
    const windows = Object.entries(WINDOWS);
    await Promise.all(windows.map(([kind, size]) => context.test(kind, () => onStage(browser, size, body))));
  });
}

/** @type {(page: Page, selector: string, hasText: string | RegExp) => Promise<void>} */
export const shows = (page, selector, hasText) => page.locator(selector, { hasText }).first().waitFor();

/** @type {(page: Page, name: string) => Promise<void>} */
export const press = (page, name) =>
  page
    .getByRole("button", { name })
    .or(page.getByRole("link", { name, exact: true }))
    .click();

/** @type {(count: number, line: (number: number) => string) => string} */
export const lines = (count, line) =>
  Array.from({ length: count }, (_, number) => `${line(number)}\n`).join("");

/**
 * Types each value into the field of that name.
 * @param {Page} page
 * @param {Record<string, string>} fields
 */
export async function fill(page, fields) {
  for (const [name, value] of Object.entries(fields)) await page.locator(`[name="${name}"]`).fill(value);
}

/**
 * Has the console get each form twice, and the browser see only the second answer, as after a double click.
 * @param {Page} page
 */
export function sendFormsTwice(page) {
  return page.route("**/*", async (route) => {
    if (route.request().method() === "POST") await route.fetch({ maxRedirects: 0 });
    await route.continue();
  });
}
