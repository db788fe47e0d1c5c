// Fetches the page again and swaps its content in, keeping open the rows that are open, and a table as it was sorted.
const PAUSE_MS = 2000;
const collator = new Intl.Collator("en", { numeric: true });
let sorting;

// Empty cells go last in both directions. Equal cells keep the order in which the page came.
function sort(page) {
  const table = page.querySelector(".sortable");
  if (!table) return;
  const rows = [...table.tBodies[0].rows];
  for (const [place, row] of rows.entries()) row.dataset.place ??= place;
  if (!sorting) return;
  const { column, sign } = sorting;
  for (const title of table.querySelectorAll("th")) title.removeAttribute("aria-sort");
  table.rows[0].cells[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  rows.sort((...pair) => {
    const [one, other] = pair.map((row) => row.cells[column].dataset.order ?? row.cells[column].textContent);
    return !one - !other || sign * collator.compare(one, other) || pair[0].dataset.place - pair[1].dataset.place;
  });
  table.tBodies[0].append(...rows);
}

document.addEventListener("click", (event) => {
  const column = event.target.closest(".sortable th")?.cellIndex;
  if (column === undefined) return;
  sorting = { column, sign: sorting?.column === column ? -sorting.sign : 1 };
  sort(document);
});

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
  sort(fresh);
  const [shown, next] = [document, fresh].map((page) => page.querySelector("main"));
  if (shown.isEqualNode(next)) return;
  const focused = document.activeElement.closest("details")?.id;
  const column = document.activeElement.closest("th")?.cellIndex;
  document.title = fresh.title;
  shown.replaceWith(next);
  document.getElementById(focused)?.firstElementChild.focus({ preventScroll: true });
  document.querySelectorAll("th button")[column]?.focus({ preventScroll: true });
}

setTimeout(refresh, PAUSE_MS);
