// A click on a heading sorts a <table class="sortable">, by each cell's data-value or else its text. Empty values go
// last either way. <th data-sort="none"> does not sort; <th data-sort="descending"> starts with the largest.
// The table then gets a "sorted" event.
"use strict";
(() => {
  const words = new Intl.Collator("en", { numeric: true, sensitivity: "base" });
  const valueOf = (cell) => {
    const text = (cell?.dataset.value ?? cell?.textContent ?? "").trim();
    if (text === "" || text === "\u2013") return null;
    return Number.isFinite(Number(text)) ? Number(text) : text;
  };
  const compare = (a, b) =>
    typeof a === "number" && typeof b === "number" ? a - b : words.compare(String(a), String(b));

  function sort(table, heading) {
    const turned = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
    const order = turned ?? heading.dataset.sort ?? "ascending";
    const sign = order === "descending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", order);
    for (const body of table.tBodies) {
      const rows = Array.from(body.rows, (row) => [valueOf(row.cells[heading.cellIndex]), row]);
      rows.sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b)));
      for (const [, row] of rows) body.append(row);
    }
    table.dispatchEvent(new Event("sorted", { bubbles: true }));
  }

  for (const heading of document.querySelectorAll("table.sortable > thead th:not([data-sort=none])")) {
    const button = document.createElement("button");
    button.type = "button";
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sort(heading.closest("table"), heading));
  }
})();
