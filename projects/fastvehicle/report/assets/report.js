"use strict";

// The UI state is stored in the history entry, so that Back and Reload restore it.
const state = history.state ?? {};
function saveState(key, value) {
  state[key] = value;
  history.replaceState(state, "");
}

// Sort by the column of `header`, reversing its current order. Missing numbers always come last.
function sortTable(header) {
  const body = header.closest("table").tBodies[0];
  const isNumeric = header.classList.contains("number");
  const currentOrder = header.getAttribute("aria-sort");
  const isDescending = currentOrder ? currentOrder === "ascending" : isNumeric;
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  const sign = isDescending ? -1 : 1;
  const rows = [...body.rows].sort((leftRow, rightRow) => {
    const leftCell = leftRow.cells[header.cellIndex];
    const rightCell = rightRow.cells[header.cellIndex];
    if (!isNumeric) {
      return sign * leftCell.textContent.localeCompare(rightCell.textContent, undefined, { numeric: true });
    }
    const left = parseFloat(leftCell.dataset.value);
    const right = parseFloat(rightCell.dataset.value);
    if (isNaN(left) || isNaN(right)) return isNaN(left) - isNaN(right);
    return sign * (left - right);
  });
  body.append(...rows);
}
for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => sortTable(header));
}

const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => state.dark ?? darkSchemeQuery.matches;
function applyTheme() {
  document.documentElement.classList.toggle("dark", isDark());
  document.getElementById("theme").setAttribute("aria-pressed", isDark());
}
document.getElementById("theme").addEventListener("click", () => {
  saveState("dark", !isDark());
  applyTheme();
});
darkSchemeQuery.addEventListener("change", applyTheme);
applyTheme();

// A closed <details> element prints no content, so every run is opened while printing.
for (const run of document.querySelectorAll(".run")) {
  let isOpenOnScreen = state[run.id] ?? run.open;
  run.open = isOpenOnScreen;
  run.firstElementChild.addEventListener("click", () => {
    isOpenOnScreen = !run.open;
    saveState(run.id, isOpenOnScreen);
  });
  addEventListener("beforeprint", () => (run.open = true));
  addEventListener("afterprint", () => (run.open = isOpenOnScreen));
}
