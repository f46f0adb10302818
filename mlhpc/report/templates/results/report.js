// Filters the rows of long tables, and opens a result that a link points to.
(() => {
  for (const filter of document.querySelectorAll(".filter")) {
    const body = filter.nextElementSibling.querySelector("tbody");
    const input = filter.querySelector("input");
    filter.hidden = false;
    input.addEventListener("input", () => {
      const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
      let shown = 0;
      for (const row of body.rows) {
        const text = Array.from(row.cells, (cell) => cell.textContent).join(" ").toLowerCase();
        row.hidden = !words.every((word) => text.includes(word));
        shown += !row.hidden;
      }
      filter.querySelector("output").textContent = words.length ? `${shown} of ${body.rows.length} rows` : "";
    });
  }

  const reveal = (hash) => document.getElementById(hash.slice(1))?.closest("details")?.setAttribute("open", "");
  document.addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
  reveal(location.hash);
})();
