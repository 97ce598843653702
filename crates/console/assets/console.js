// Keeps a page current by fetching it again. The server renders and escapes everything; this only moves its nodes.

const REFRESH_MS = 2000;
const TAIL_MS = 1000;
const HIDDEN_MS = 15000;
/** After this long with no answer, what is shown is marked as old. */
const STALE_MS = 4000;
const TIMEOUT_MS = 60000;
const PAGE_RECORDS = 50;
const TAIL_RECORDS = 200;
/** A search stops by itself after this long, and offers to go on. */
const SEARCH_MS = 20000;

/** @type {(id: string, page?: Document) => HTMLElement} */
const part = (id, page = document) => /** @type {HTMLElement} */ (page.getElementById(id));

let isPaused = false;
let wake = () => {};

/** @param {"Live" | "Paused" | "Not live" | "Searching"} state */
function showState(state, why = "") {
  part("pulse").hidden = false;
  part("pulse").textContent = part("pulse").dataset.state = isPaused ? "Paused" : state;
  part("stale").hidden = !why;
  if (part("stale").textContent !== why) part("stale").textContent = why;
  part("content").classList.toggle("old", why !== "");
}

/**
 * Waits, but not past the tab's return to view, and then for as long as updates are paused.
 * @param {number} ms
 */
async function rest(ms) {
  do {
    await new Promise((resolve) => {
      wake = () => resolve(null);
      setTimeout(resolve, document.hidden ? HIDDEN_MS : ms);
    });
  } while (isPaused);
}

/**
 * The page at `address`, or null once the reader has been told that there is none.
 * @param {string} address
 */
async function load(address) {
  const stale = () => showState("Not live", "There is no answer. What is shown is out of date.");
  const timer = setTimeout(stale, STALE_MS);
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    // The session has ended, and loading this page anew leads to the login.
    if (response.redirected) location.reload();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (part("content", page) && !response.redirected) return page;
  } catch {
    // It is reported below, as is an answer from some proxy.
  } finally {
    clearTimeout(timer);
  }
  stale();
  return null;
}

/**
 * Makes `old` like `fresh` in place, so that focus, selection and typed text survive.
 * @param {Node} old
 * @param {Node} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes)
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  /** @type {(node: Node) => string} */
  const kind = (node) => node.nodeName + (node instanceof Element ? `#${node.id}` : "");
  const spare = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const index = spare.findIndex((node) => kind(node) === kind(child));
    if (index < 0) return child;
    const [kept] = spare.splice(index, 1);
    morph(kept, child);
    return kept;
  });
  spare.forEach((node) => node.remove());
  children.forEach((child, index) => {
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  });
}

async function refresh() {
  for (let took = 0; part("content").hasAttribute("data-live");) {
    // A page that is slow to make is asked for less often.
    await rest(Math.min(Math.max(REFRESH_MS, 3 * took), 3 * REFRESH_MS));
    const started = performance.now();
    const page = await load(location.href);
    took = performance.now() - started;
    if (!page || isPaused) continue;
    if (part("failure") && !part("failure", page)) return location.reload();
    morph(part("content"), part("content", page));
    showState(part("failure") ? "Not live" : "Live");
  }
}

/**
 * The next records, or null once the reader has been told why there are none.
 * @param {string} address
 */
async function loadRecords(address) {
  const page = await load(address);
  if (!page || part("records", page)) return page;
  const why = page.querySelector("#notice, #failure p")?.textContent;
  showState("Not live", `${why} What is shown may be out of date.`);
  return null;
}

/** @param {Document} page */
function takeRest(page) {
  for (const id of ["letters", "undecoded"])
    if (part(id, page).children.length > 0) morph(part(id), part(id, page));
  morph(part("rest"), part("rest", page));
}

async function tail() {
  for (let address; (address = part("rest").dataset.tail);) {
    await rest(TAIL_MS);
    const page = await loadRecords(address);
    if (!page || isPaused) continue;
    showState("Live");
    const rows = [...part("records", page).children];
    const passed = Number(part("rest", page).dataset.left);
    if (passed > 0) {
      const textContent = `${passed.toLocaleString("en")} offsets came too fast to show`;
      rows.push(Object.assign(document.createElement("li"), { className: "gap", textContent }));
    }
    part("records").prepend(...rows);
    [...part("records").children].slice(TAIL_RECORDS).forEach((row) => row.remove());
    takeRest(page);
  }
}

async function search() {
  const deadline = performance.now() + SEARCH_MS;
  const wantsMore = () => part("records").children.length < PAGE_RECORDS && performance.now() < deadline;
  for (let address; (address = part("rest").dataset.next) && wantsMore() && !isPaused;) {
    showState("Searching");
    const page = await loadRecords(address);
    if (!page) return;
    part("records").append(...part("records", page).children);
    takeRest(page);
  }
  showState("Paused");
  part("pulse").hidden = true;
}

part("pulse").addEventListener("click", () => {
  isPaused = !isPaused;
  // What was out of date stays so.
  if (isPaused) showState("Paused", part("stale").textContent ?? "");
  else wake();
});
document.addEventListener("visibilitychange", () => wake());

// News of a change is for whoever made it, and no part of a link that is shared.
const here = new URL(location.href);
if (here.searchParams.has("done")) {
  here.searchParams.delete("done");
  history.replaceState(null, "", here);
}

if (part("content").hasAttribute("data-live")) {
  showState(part("failure") ? "Not live" : "Live");
  void refresh();
} else if (part("rest")?.dataset.tail) {
  showState("Live");
  void tail();
} else if (part("rest")) {
  void search();
}
