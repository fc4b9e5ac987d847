// The table of tests by targets, with its search and filters. A filter picks results, and their tests are shown.

const PAGE_ROWS = 100;
const RANKS = Object.fromEntries(OUTCOMES.map((outcome, at) => [outcome, Math.min(at, OUTCOMES.indexOf("passed"))]));
const badness = (result) => (moreOf(result).changes?.includes("new-failure") ? 1 : -RANKS[outcomeOf(result)]);
const worstFirst = (results) => results.toSorted((one, other) => badness(other) - badness(one));
const timeWords = (result) => !NOT_RUN.has(outcomeOf(result)) && duration(report.ms[result]);
const peakWords = (result) => report.peak[result] && (ownPeakOf(result) ? "" : "≤ ") + memory(report.peak[result]);
// For each order: its name, the weight by which it sorts, and what a square then shows.
const ORDERS = {
  "": ["Worst first", badness, timeWords],
  collected: ["As collected", () => 0, timeWords],
  time: ["Slowest first", (result) => report.ms[result], timeWords],
  memory: ["Hungriest first", ownPeakOf, peakWords],
};
const lowerIds = once(() => report.ids.map((id) => id.toLowerCase()));
const lowerTexts = once(() => report.texts.map((each) => each.toLowerCase()));

function says(result, word) {
  const [test, more, texts] = [report.test[result], moreOf(result), lowerTexts()];
  if (lowerIds()[test].includes(word) || texts[report.entries[test]].includes(word)) return true;
  if (more === NOTHING) return texts[report.pastWords[result]].includes(word);
  return more.cause?.includes(word) || [more.message, more.waiver, more.story].some((at) => texts[at ?? 0].includes(word));
}

function differsBetweenTargets(row) {
  const fates = cellsOf(row).map((cell) => standing(row, cell).fate);
  return distinct(fates).length > 1;
}

function filterOf({ q = "", outcome, cause, group, target, change, failure, waiver }) {
  const conditions = [
    group && ((result) => cellOf(result).group === group),
    target && ((result) => cellOf(result).target === target),
    outcome && ((result) => (outcome === "red" ? RED.has(outcomeOf(result)) : shownAs(result) === outcome)),
    cause && ((result) => moreOf(result).cause === cause),
    change && ((result) => moreOf(result).changes?.includes(change)),
    failure && ((result) => moreOf(result).signature === failure - 1),
    waiver && ((result) => text(moreOf(result).waiver) === waiver),
    ...distinct(q.toLowerCase().split(/\s+/)).map((word) => (result) => says(result, word)),
  ].filter(Boolean);
  return conditions.length > 0 && ((result) => conditions.every((holds) => holds(result)));
}

function testsView(choice) {
  const [, weight, amount] = ORDERS[Object.hasOwn(ORDERS, choice.order) ? choice.order : ""];
  const fits = filterOf(choice);
  const [rows, counts] = [[], {}];
  for (const row of allRows()) {
    const found = fits ? row.filter(fits) : row;
    if (!found.length || (choice.differs && !differsBetweenTargets(row))) continue;
    rows.push({ row, found, weight: found.reduce((most, result) => Math.max(most, weight(result)), -Infinity) });
    if (fits || choice.differs) found.map(shownAs).forEach((word) => (counts[word] = (counts[word] ?? 0) + 1));
  }
  rows.sort((one, other) => other.weight - one.weight);

  const pages = Math.ceil(rows.length / PAGE_ROWS);
  const page = Math.max(1, Math.min(pages, parseInt(choice.page) || 1));
  const turn = (label, to) =>
    h("a.button", to >= 1 && to <= pages ? { href: changed({ page: to > 1 && to }) } : { "aria-disabled": "true" }, label);
  const pager = [turn("Previous", page - 1), `Page ${number(page)} of ${number(pages)}`, turn("Next", page + 1)];
  const orders = Object.entries(ORDERS).map(([value, [words]]) => [value, words]);
  const shown = rows.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS);
  return [
    h(
      "div.tally",
      fits || choice.differs ? whatMatches(choice, rows.length, counts) : h("span.found", status(wholeAmount())),
      tick("differs", "Differs between targets"),
      menu("order", "Order", orders),
    ),
    amount === peakWords && note("Each square gives peak GPU memory. ≤ marks a peak that the test before may have left."),
    rows.length ? testsTable(shown, amount) : h("div.card.empty", "No test matches."),
    pages > 1 && h("nav.pager", { "aria-label": "Pages" }, pager),
  ];
}

const status = (words) => h("span", { role: "status" }, words);

function whatMatches({ failure, waiver, order }, tests, counts) {
  const results = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const words = [
    `${number(tests)} of ${plural(report.ids.length, "test")}`,
    resultCount > report.ids.length && `, ${number(results)} of ${plural(resultCount, "result")}`,
    failure && " with this failure",
    waiver && ` waived for “${waiver}”`,
  ];
  const badges = SHOWN.filter((word) => counts[word]).map((word) => badge(word, `${number(counts[word])} ${word}`));
  return h("span.found", status(words), badges, h("a", { href: testsAddress({ order }) }, "Clear filters"));
}

function testFilters() {
  const named = (all, values) => [["", all], ...values.map((value) => [value, value])];
  const outcomes = named("Any outcome", SHOWN.filter((outcome) => totals[outcome]));
  if (report.signatures.length) outcomes.splice(1, 0, ["red", "any failure"]);
  // Most tests that no longer run have no result, so only the overview can list them all.
  const changes = Object.entries(report.baseline?.kinds ?? {}).filter(([kind, { count }]) => count && kind !== GONE);
  return h(
    "div.filters",
    { role: "search" },
    searchBox("q", "Search tests, messages and causes ( / )"),
    menu("outcome", "Outcome", outcomes),
    menu("cause", "Cause", named("Any cause", distinct(notable.map((result) => moreOf(result).cause)))),
    menu("group", "Group", named("Any group", report.groups)),
    menu("target", "Target", named("Any target", report.targets)),
    menu("change", "Change", [["", "Any change"], ...changes.map(([kind, { title }]) => [kind, title.toLowerCase()])]),
  );
}

// One line for each thing that is said of a test, with the targets of which it is said.
function remarks(row, results) {
  function said(result) {
    const { changes = [], cause, reused } = moreOf(result);
    return [changes, cause, gistOf(result) || (reused && !changes.length ? "" : storyOf(result))];
  }
  const telling = results.filter((result) => said(result).flat().some(Boolean));
  return [...groupBy(telling, (result) => JSON.stringify(said(result))).values()].map((alike) => {
    const [changes, , words] = said(alike[0]);
    return h(
      "div.about",
      cellsOf(row).length > 1 && h("strong", targetsOf(alike)),
      changes.map((kind) => tag(kind.replaceAll("-", " "), changeTone(kind))),
      causeTag(alike[0]),
      h("span.small", { title: words }, words),
    );
  });
}

function testsTable(rows, amount) {
  function square({ row, found }, target) {
    const cell = cellsOf(row).find((each) => each.target === target);
    if (!cell) return h("td.none", { title: "This group does not list this target" }, "–");
    const { results, ...why } = standing(row, cell);
    const name = () => h("span.target", target);
    if (!results.length) return h("td", lacking(why, name()));
    const link = (result) => resultLink(result, name(), resultBadge(result), h("span.small", amount(result)));
    return h(results.some((result) => found.includes(result)) ? "td" : "td.unmatched", results.map(link));
  }
  function line(each) {
    const results = worstFirst(each.found);
    const name = h("div.head", resultLink(results[0]), tag(dotted(cellOf(results[0]).group, entryOf(results[0]))));
    return h(
      "tr",
      h("th", { scope: "row" }, name, remarks(each.row, results)),
      report.targets.map((target) => square(each, target)),
    );
  }
  const head = h("thead", h("tr", ["Test", ...report.targets].map((name) => h("th", { scope: "col" }, name))));
  const kind = report.targets.length > 4 ? "table.tests.wide" : "table.tests";
  return h("div.card.scroll", h(kind, { "aria-label": "Tests by targets" }, head, h("tbody", rows.map(line))));
}

addView("tests", { title: "Tests", draw: testsView, controls: testFilters, count: report.ids.length });
