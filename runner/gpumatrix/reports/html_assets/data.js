// The report, and ways into its columns. A "result" is a place in them, and a "row" is one test across the targets.

const report = JSON.parse(document.getElementById("data").textContent);

// Worst first.
const OUTCOMES = [
  "failed",
  "crashed",
  "timeout",
  "missing",
  "flaky",
  "waived",
  "passed",
  "xfailed",
  "skipped",
  "unfit",
];
const RED = new Set(["failed", "crashed", "timeout"]);
const NOT_RUN = new Set(["missing", "skipped", "unfit"]);
const NOTHING = Object.freeze({});

const resultCount = report.outcome.length;
const text = (number) => report.texts[number ?? 0];
const outcomeOf = (result) => report.letters[report.outcome[result]];
const cellOf = (result) => report.cells[report.cell[result]];
const idOf = (result) => report.ids[report.test[result]];
const entryOf = (result) => text(report.entries[report.test[result]]);
const moreOf = (result) => report.more[result] ?? NOTHING;
const storyOf = (result) => text(moreOf(result).story ?? report.pastWords[result]).replaceAll(" -> ", " → ");
const reproOf = (result) => report.commands[report.repro[result]].split("\0").join(idOf(result));
const placeOf = (result) => [cellOf(result).target, cellOf(result).group, entryOf(result)].filter(Boolean).join("/");
const ownPeakOf = (result) => (report.inherited[result] ? 0 : report.peak[result]);
const adviceFor = (cause) => (Object.hasOwn(report.advice, cause) ? report.advice[cause] : null);

const gpus = new Map(report.cells.flatMap((cell) => cell.gpus).map((gpu) => [gpu.uuid, gpu]));
const modelOf = (gpu) => gpu.name.replace(/^NVIDIA /, "");
const distinct = (values) => [...new Set(values)].filter(Boolean);
const notable = Object.keys(report.more).map(Number);

function groupBy(members, key) {
  const groups = new Map();
  for (const member of members) {
    const name = key(member);
    if (groups.has(name)) groups.get(name).push(member);
    else groups.set(name, [member]);
  }
  return groups;
}

function once(make) {
  let value;
  return () => (value ??= make());
}

const allRows = once(() => {
  const rows = report.ids.map(() => []);
  for (let result = 0; result < resultCount; result++) {
    const row = rows[report.test[result]];
    // pytest can be made to collect one id twice, and the second must not hide the first.
    if (row.length && report.cell[row.at(-1)] === report.cell[result]) rows.push([result]);
    else row.push(result);
  }
  return rows;
});

// A result of an earlier run is shown and counted apart.
const shownAs = (result) => (moreOf(result).reused ? "reused" : outcomeOf(result));
const SHOWN = [...OUTCOMES, "reused"];
const totals = Object.fromEntries(
  SHOWN.map((word) => [word, report.cells.reduce((sum, cell) => sum + (cell.shown[word] ?? 0), 0)]),
);
