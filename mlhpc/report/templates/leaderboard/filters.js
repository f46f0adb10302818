// The form hides rows, and those that stay are ranked among themselves. A row's data-quality and data-time are its
// ranks on the whole board; data-energy, -host and -device are joules and bytes, and empty where not measured.
(() => {
  const form = document.getElementById("filters");
  const field = (name) => form.elements.namedItem(name);
  const rows = Array.from(document.querySelectorAll(".row"));
  const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const texts = new Map(rows.map((row) => {
    const named = row.querySelectorAll(".entry, .hardware");
    return [row, folded(Array.from(named.length ? named : [row], (cell) => cell.textContent).join(" "))];
  }));
  const units = { energy: 1e3, host: 1e9, device: 1e9 };

  function matches(row) {
    const facts = { ...row.closest(".board")?.dataset, ...row.dataset };
    return ["benchmark", "data", "kind"].every((name) => [facts[name], ""].includes(field(name).value)) &&
      folded(field("search").value).split(/\s+/).every((word) => texts.get(row).includes(word));
  }

  // "within", "over" or "unmeasured"
  function budgetState(row) {
    const limits = Object.keys(units).filter((name) => field(name).value !== "");
    if (limits.some((name) => row.dataset[name] && row.dataset[name] / units[name] > field(name).valueAsNumber)) return "over";
    return limits.every((name) => row.dataset[name]) ? "within" : "unmeasured";
  }

  function rank(board) {
    const by = field("rank").value || board.dataset.ownRank;
    const own = Array.from(board.querySelectorAll(".row"));
    const placeOf = (row) => Number(row.dataset[by]) || Infinity;
    const places = own.filter((row) => !row.hidden).map(placeOf).sort((a, b) => a - b || 0);
    for (const row of own) {
      const place = placeOf(row) < Infinity ? places.indexOf(placeOf(row)) + 1 : 0;
      const mark = row.querySelector(".rank span");
      mark.textContent = place || "\u2013";
      mark.classList.toggle("first", place === 1);
      mark.parentElement.dataset.value = row.dataset[by];
    }
    if (by === board.dataset.rank) return;
    board.dataset.rank = by;
    board.querySelector("tbody").append(...own.sort((a, b) => placeOf(a) - placeOf(b) || 0));
    for (const heading of board.querySelectorAll("th")) heading.removeAttribute("aria-sort");
    board.querySelector("th.rank").setAttribute("aria-sort", "ascending");
  }

  function update() {
    let unmeasured = 0;
    for (const row of rows) {
      const state = matches(row) ? budgetState(row) : "over";
      row.hidden = state === "over" || (state === "unmeasured" && !field("unmeasured").checked);
      unmeasured += row.hidden && state === "unmeasured";
    }
    for (const group of document.querySelectorAll(".group")) group.hidden = !group.querySelector(".row:not([hidden])");
    document.querySelectorAll(".board").forEach(rank);
    const shown = rows.filter((row) => !row.hidden).length;
    document.getElementById("tally").value =
      `Showing ${shown} of ${rows.length}` + (unmeasured ? `; ${unmeasured} hidden as not measured.` : ".");
  }

  form.hidden = false;
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("reset", () => setTimeout(update)); // the fields are cleared after the event
  addEventListener("pageshow", () => setTimeout(update)); // going back restores the fields
  update();
})();
