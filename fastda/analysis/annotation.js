// Assigns a class to each figure of annotation.html, and downloads the annotation file.
// `rows` holds the CSV's cells, header first, with the label in the last column.
const { fileName, rows, choices } = JSON.parse(document.getElementById("data").textContent);
const figures = [...document.querySelectorAll("figure")];
const buttons = [...document.querySelectorAll("#classes button")];
const filter = document.getElementById("filter");
let selectedIndex = 0;
let matchIndex = -1;
let hasUnsavedLabels = false;

function render() {
  const query = filter.value.trim().toLowerCase();
  const names = choices.map((choice) => choice.name.toLowerCase());
  const matchIndices = [
    choices.findIndex((choice) => choice.name === filter.value),
    names.indexOf(query),
    names.findIndex((name) => name.startsWith(query)),
    names.findIndex((name) => name.includes(query)),
  ];
  matchIndex = query ? (matchIndices.find((index) => index >= 0) ?? -1) : -1;
  buttons.forEach((button, index) => {
    button.hidden = !names[index].includes(query);
    button.classList.toggle("match", index === matchIndex);
  });
  figures.forEach((figure, index) => figure.classList.toggle("selected", index === selectedIndex));
  const labelledCount = figures.filter((figure) => rows[figure.dataset.row].at(-1)).length;
  const suffix = hasUnsavedLabels ? ", not saved" : "";
  document.getElementById("progress").textContent = `${labelledCount} of ${figures.length} labelled${suffix}`;
}

// After the last figure nothing is selected, so that an extra keystroke does not overwrite its label.
function selectFigure(index) {
  selectedIndex = Math.max(0, Math.min(index, figures.length));
  filter.value = "";
  filter.focus({ preventScroll: true });
  figures[selectedIndex]?.scrollIntoView({ block: "nearest" });
  render();
}

function setLabel(choice, step) {
  const figure = figures[selectedIndex];
  if (figure) {
    rows[figure.dataset.row].splice(-1, 1, choice.cell);
    figure.querySelector("output").textContent = choice.name;
    hasUnsavedLabels = true;
  }
  selectFigure(selectedIndex + step);
}

function downloadCsv() {
  const lines = rows.map((cells) => cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" })); // Excel needs the BOM
  link.download = fileName;
  link.click();
  hasUnsavedLabels = false;
  selectFigure(selectedIndex);
}

buttons.forEach((button, index) => button.addEventListener("click", () => setLabel(choices[index], 1)));
figures.forEach((figure, index) => figure.addEventListener("click", () => selectFigure(index)));
document.getElementById("save").addEventListener("click", downloadCsv);
filter.addEventListener("input", render);
filter.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter" && matchIndex >= 0) setLabel(choices[matchIndex], 1);
  else if (filter.value) return;
  else if (event.key === "ArrowRight") selectFigure(selectedIndex + 1);
  else if (event.key === "ArrowLeft") selectFigure(selectedIndex - 1);
  else if (event.key === "Delete") setLabel({ name: "", cell: "" }, 0);
});
window.addEventListener("beforeunload", (event) => hasUnsavedLabels && event.preventDefault());
render();
