// Fetches the page again and swaps its content in, keeping open the rows that are open.
const PAUSE_MS = 2000;

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(30000) });
    const text = await response.text();
    if (!response.ok) throw new Error(text);
    stale.hidden = true;
    const isBeingRead = !getSelection().isCollapsed;
    if (!isBeingRead) show(new DOMParser().parseFromString(text, "text/html"));
  } catch (error) {
    stale.textContent = `This page is out of date: ${error.message}`;
    stale.hidden = false;
  }
  setTimeout(refresh, PAUSE_MS);
}

function show(fresh) {
  for (const row of document.querySelectorAll("details[open]")) {
    fresh.getElementById(row.id)?.setAttribute("open", "");
  }
  const [shown, next] = [document, fresh].map((page) => page.querySelector("main"));
  if (shown.isEqualNode(next)) return;
  const focused = document.activeElement.closest("details")?.id;
  document.title = fresh.title;
  shown.replaceWith(next);
  document.getElementById(focused)?.firstElementChild.focus({ preventScroll: true });
}

setTimeout(refresh, PAUSE_MS);
