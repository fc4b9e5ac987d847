// Where the time and the memory went.

const NEARLY_FULL = 0.8;
const MOST_RANKED = 100;
const STAGES = [
  ["image", "image", "odd"],
  ["waiting", "waiting for its turn", "quiet"],
  ["startup", "start-up", "warn"],
  ["collection", "collection", "good"],
  ["tests", "tests", "accent"],
];

function timelineView() {
  const tracks = allTracks();
  if (!tracks.length) return h("div.card.empty", "No test ran.");
  const legend =
    "All tracks have one scale, and each starts with its first test. Taller bars failed, and no test ran where it is " +
    "shaded. Memory is the sum of the running tests' peaks. Drag to zoom, and click a bar to open it.";
  return [
    timeSpent(),
    section("Timeline", note(legend), timeline(tracks)),
    nearlyFull(),
    h(
      "div.pair",
      ranking("Slowest", (result) => report.ms[result], duration),
      ranking("Hungriest, by peak GPU memory", ownPeakOf, memory),
    ),
  ];
}

function timeSpent() {
  const total = (cell) => STAGES.reduce((sum, [stage]) => sum + cell.time_spent[stage], 0);
  const cells = report.cells.filter((cell) => cell.time_spent).sort((one, other) => total(other) - total(one));
  function draw(cell) {
    const { time_spent: spent, time_words: words } = cell;
    const pieces = STAGES.filter(([stage]) => spent[stage] >= 0.05).map(([stage, name, tone]) => {
      const piece = h(`span.${tone}`, { title: `${name}: ${duration(1000 * spent[stage])}` });
      piece.style.width = `${(100 * spent[stage]) / total(cells[0])}%`;
      return piece;
    });
    return h(
      "li",
      h("div.head", h("span.id", `${cell.target}/${cell.group}`), h("strong", duration(1000 * total(cell)))),
      h("span.bar.meter", pieces),
      h("p.small", words),
      spent.advice && h("p.advice", prose(spent.advice)),
    );
  }
  const legend = note(STAGES.map(([, name, tone]) => [tag(name, tone), " "]), "Of several shards, the slowest is shown.");
  return cells.length > 0 && section("Where the time went", legend, h("div.card.padded", list("ul.ranking", cells, draw)));
}

function measured(result, words, share, tone = "accent") {
  const fill = h(`span.${tone}`);
  fill.style.width = `${100 * Math.min(1, share)}%`;
  return h(
    "li",
    h("div.head", resultLink(result), tag(placeOf(result)), h("strong", words)),
    h("span.bar.meter", fill),
  );
}

function ranking(title, value, words) {
  const results = allRows()
    .map((row) => row.reduce((best, result) => (value(result) > value(best) ? result : best)))
    .filter(value)
    .sort((one, other) => value(other) - value(one));
  const draw = (result) => measured(result, words(value(result)), value(result) / value(results[0]));
  return (
    results.length > 0 && section(title, h("div.card.padded", list("ul.ranking", results.slice(0, MOST_RANKED), draw)))
  );
}

// Many tests take more on a larger card, so only the peak in the cell with the smallest one counts.
function nearlyFull() {
  const smallest = report.cells.map((cell) => cell.gpus.toSorted((one, other) => one.memory_mib - other.memory_mib)[0]);
  const cardOf = (result) => smallest[report.cell[result]];
  const share = (result) => report.peak[result] / cardOf(result).memory_mib;
  const tightest = (best, result) =>
    (cardOf(best).memory_mib - cardOf(result).memory_mib || share(result) - share(best)) > 0 ? result : best;
  const results = allRows()
    .map((row) => row.filter((result) => report.peak[result] && cardOf(result)?.memory_mib))
    .filter((row) => row.length)
    .map((row) => row.reduce(tightest))
    .filter((result) => ownPeakOf(result) && share(result) >= NEARLY_FULL)
    .sort((one, other) => share(other) - share(one));
  const words = (result) =>
    `${memory(report.peak[result])}, ${Math.round(100 * share(result))}% of ${modelOf(cardOf(result))}`;
  const draw = (result) => measured(result, words(result), share(result), "warn");
  return (
    results.length > 0 &&
    section("Close to the memory of their smallest card", h("div.card.padded", list("ul.ranking", results, draw)))
  );
}

addView("timeline", { title: "Timeline", draw: timelineView });
