// Fetches the page periodically and patches the DOM in place, so that focus, selection and scroll position survive.
"use strict";

const refreshIntervalMs = 3000;
const requestTimeoutMs = 8000;
const searchDebounceMs = 150;
// maxAgeMs is how long a page is shown as current without a newer response.
const maxAgeMs = 10000;

const page = document.getElementById("page");
let refreshTimer;
let newestRequestId = 0;
let refreshedAt = Date.now();
// pointerDownAt is 0 unless a button is held. A patch could then move the target of the click.
let pointerDownAt = 0;

function scheduleRefresh(delayMs) {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(refreshPage, delayMs);
}

async function refreshPage() {
  clearTimeout(refreshTimer);
  if (document.hidden) return; // visibilitychange restarts the timer
  const requestId = ++newestRequestId;
  const response = await fetchDocument();
  while (Date.now() - pointerDownAt < 2000) await new Promise((resolve) => setTimeout(resolve, 50));
  if (requestId !== newestRequestId) return;
  const newPage = response?.getElementById("page");
  // A proxy's error page has no data-rendered-at, and a cached response has the previous one.
  const isCurrent = Boolean(newPage?.dataset.renderedAt) && newPage.dataset.renderedAt !== page.dataset.renderedAt;
  keepScrollAnchor(() => {
    if (isCurrent) {
      patchNode(page, newPage);
      document.title = response.title;
      refreshedAt = Date.now();
    }
    setStale(!isCurrent);
  });
  scheduleRefresh(refreshIntervalMs);
}

async function fetchDocument() {
  try {
    const response = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(requestTimeoutMs) });
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return null;
  }
}

function setStale(isStale) {
  document.getElementById("offline").hidden = !isStale;
  document.body.classList.toggle("stale", isStale);
  if (isStale) document.title = "Readiness is unknown · preheat";
}

// keepScrollAnchor keeps the hovered or focused control at its position in the viewport during updateDOM.
function keepScrollAnchor(updateDOM) {
  const focused = document.activeElement;
  const anchor = [focused, page.querySelector("a:hover, button:hover")].find((element) => {
    const top = element?.getBoundingClientRect().top;
    return element !== document.body && top >= 0 && top < innerHeight;
  });
  const previousTop = anchor?.getBoundingClientRect().top;
  updateDOM();
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // moving a node blurs it
  // At the top of the page, scrolling would hide the headline.
  if (anchor?.isConnected && scrollY > 0) scrollBy(0, anchor.getBoundingClientRect().top - previousTop);
}

// patchNode makes node equal to source, and leaves what is equal untouched. Children match by id, or else by position.
function patchNode(node, source) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== source.nodeValue) node.nodeValue = source.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) if (!source.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of source.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);

  const isBlank = (child) => child.nodeType === Node.TEXT_NODE && child.nodeValue.trim() === "";
  const getKey = (child) => (isBlank(child) ? "blank" : `${child.nodeName}#${child.id ?? ""}`);
  const unusedChildren = new Set(node.childNodes);
  const children = [...source.childNodes].map((sourceChild) => {
    const key = getKey(sourceChild);
    for (const child of unusedChildren) {
      if (getKey(child) !== key) continue;
      unusedChildren.delete(child);
      patchNode(child, sourceChild);
      return child;
    }
    return sourceChild;
  });
  for (const child of unusedChildren) child.remove();
  // Reorder around the elements, since moving one would drop a selection in it.
  let cursor = node.firstChild;
  for (const child of children) {
    while (cursor && cursor !== child && isBlank(cursor) && child.parentNode === node && !isBlank(child)) {
      const blank = cursor;
      cursor = cursor.nextSibling;
      blank.remove();
    }
    if (child === cursor) cursor = cursor.nextSibling;
    else node.insertBefore(child, cursor);
  }
}

// selectView changes the query string without a navigation. The class keeps a shorter list from shortening the page.
function selectView(query) {
  history.replaceState(null, "", query);
  newestRequestId++;
  document.body.classList.add("filtered");
}

async function copyCommand(button) {
  getSelection().selectAllChildren(button.parentElement.querySelector("code"));
  // navigator.clipboard exists only on HTTPS and on localhost.
  const isCopied = document.execCommand("copy");
  button.textContent = isCopied ? "Copied" : "Selected";
}

function searchJobs(event) {
  event.preventDefault();
  const query = new URLSearchParams(location.search);
  query.set("q", page.querySelector("[name=q]").value);
  query.delete("page");
  selectView("?" + query);
  scheduleRefresh(searchDebounceMs);
}

page.addEventListener("input", searchJobs);
page.addEventListener("submit", searchJobs);
page.addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (button) return copyCommand(button);
  const link = event.target.closest("a[data-selection]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  selectView(link.search || "?");
  if (link.closest("#bottom-pages")) {
    document.querySelector(`#top-pages [rel=${link.rel}]`).focus({ preventScroll: true });
    document.getElementById("jobs").scrollIntoView();
  }
  await refreshPage();
});
addEventListener("pointerdown", () => (pointerDownAt = Date.now()));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (pointerDownAt = 0));

function markStaleIfOld() {
  if (Date.now() - refreshedAt > maxAgeMs) setStale(true);
}

document.addEventListener("visibilitychange", () => {
  // A hidden tab is not refreshed, so its title must not keep a verdict.
  if (document.hidden) document.title = "preheat";
  markStaleIfOld();
  scheduleRefresh(0);
});
setInterval(() => document.hidden || markStaleIfOld(), 1000);
scheduleRefresh(refreshIntervalMs);
