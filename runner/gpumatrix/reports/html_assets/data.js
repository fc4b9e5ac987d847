// The report, and ways into its columns. A "result" is a place in them, and a "row" is all the results of one test.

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
const storyOf = (result) => text(moreOf(result).story ?? report.pastWords[result]);
const headlineOf = (result) => text(moreOf(result).message).trim().split("\n")[0];
const reproOf = (result) => report.commands[report.repro[result]].split("\0").join(idOf(result));
const placeOf = (result) => [cellOf(result).target, cellOf(result).group, entryOf(result)].filter(Boolean).join("/");
const ownPeakOf = (result) => (report.inherited[result] ? 0 : report.peak[result]);
const adviceFor = (cause) => (Object.hasOwn(report.advice, cause) ? report.advice[cause] : null);

// The first line of its message, and the lines that set it apart from failures like it.
function gistOf(result) {
  const [headline, own] = [headlineOf(result), text(moreOf(result).own)];
  return own.startsWith(headline) ? own : `${headline} ${own}`.trim();
}

const gpus = new Map(report.cells.flatMap((cell) => cell.gpus).map((gpu) => [gpu.uuid, gpu]));
const modelOf = (gpu) => gpu.name.replace(/^NVIDIA /, "");
const distinct = (values) => [...new Set(values)].filter(Boolean);
const targetsOf = (results) => distinct(results.map((result) => cellOf(result).target)).join(", ");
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
  for (let result = 0; result < resultCount; result++) rows[report.test[result]].push(result);
  return rows;
});

const cellsByGroup = groupBy(report.cells, (cell) => cell.group);
const cellsOf = (row) => cellsByGroup.get(cellOf(row[0]).group);
const [wholesAround, testsInside] = [0, 1].map((side) => groupBy(report.inside, (pair) => pair[side]));

// How a test fared in a cell: its results, or else words for why it has none, and the result of its file if that is why.
// Its fate is equal in cells where it fared alike, and unset where that is not known.
function standing(row, cell) {
  const within = (results) => results.filter((result) => cellOf(result) === cell);
  const fateOf = (result) => `${outcomeOf(result)} ${moreOf(result).signature}`;
  const [results, test] = [within(row), report.test[row[0]]];
  if (results.length) return { results, fate: results.map(fateOf).join() };
  const [because] = (wholesAround.get(test) ?? []).flatMap(([, whole]) => within(allRows()[whole]));
  if (because !== undefined) {
    const words = outcomeOf(because) === "skipped" ? "file skipped" : "import failed";
    return { results, because, words, fate: fateOf(because) };
  }
  const imported = testsInside.get(test)?.some(([part]) => within(allRows()[part]).length);
  const fate = imported ? "imported" : cell.whole && "not collected";
  return { results, words: fate || (cell.summary ? "no result" : cell.status), fate };
}

// A result of an earlier run is shown and counted apart.
const shownAs = (result) => (moreOf(result).reused ? "reused" : outcomeOf(result));
const SHOWN = [...OUTCOMES, "reused"];
const totals = Object.fromEntries(
  SHOWN.map((word) => [word, report.cells.reduce((sum, cell) => sum + (cell.shown[word] ?? 0), 0)]),
);
