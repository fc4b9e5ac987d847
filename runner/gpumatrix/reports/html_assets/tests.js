// The table of tests by targets, with its search and filters.

const PAGE_ROWS = 100;
const RANKS = Object.fromEntries(OUTCOMES.map((outcome, at) => [outcome, Math.min(at, OUTCOMES.indexOf("passed"))]));
const largest = (row, value) => row.reduce((most, result) => Math.max(most, value(result)), -Infinity);
const ORDERS = {
  "": ["Worst first", (result) => -RANKS[outcomeOf(result)]],
  collected: ["As collected", () => 0],
  time: ["Slowest first", (result) => report.ms[result]],
  memory: ["Hungriest first", ownPeakOf],
};
const lowerIds = once(() => report.ids.map((id) => id.toLowerCase()));
const lowerTexts = once(() => report.texts.map((each) => each.toLowerCase()));

function matchingRows({ q = "", outcome, cause, group, target, change, failure, differs, order = "" }) {
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const mentions = (result, word) =>
    lowerIds()[report.test[result]].includes(word) ||
    lowerTexts()[report.entries[report.test[result]]].includes(word) ||
    lowerTexts()[moreOf(result).message ?? 0].includes(word);
  const conditions = [
    group && ((result) => cellOf(result).group === group),
    target && ((result) => cellOf(result).target === target),
    outcome && ((result) => (outcome === "red" ? RED.has(outcomeOf(result)) : shownAs(result) === outcome)),
    cause && ((result) => moreOf(result).cause === cause),
    change && ((result) => moreOf(result).changes?.includes(change)),
    failure && ((result) => moreOf(result).signature === failure - 1),
    ...words.map((word) => (result) => mentions(result, word)),
  ].filter(Boolean);
  const fits = (result) => conditions.every((holds) => holds(result));
  const varies = (row) => row.some((result) => report.outcome[result] !== report.outcome[row[0]]);
  const weight = ORDERS[Object.hasOwn(ORDERS, order) ? order : ""][1];
  return allRows()
    .filter((row) => (!differs || varies(row)) && row.some(fits))
    .map((row) => ({ row, fits, weight: largest(row, (result) => (fits(result) ? weight(result) : -Infinity)) }))
    .sort((one, other) => other.weight - one.weight);
}

function testsView(choice) {
  const rows = matchingRows(choice);
  const pages = Math.ceil(rows.length / PAGE_ROWS);
  const page = Math.max(1, Math.min(pages, parseInt(choice.page) || 1));
  const filtered = rows.length < allRows().length;
  const count =
    (filtered ? `${number(rows.length)} of ` : "") +
    plural(allRows().length, "test") +
    (choice.failure ? " with this failure" : "");
  const turn = (label, to) =>
    h("a.button", to >= 1 && to <= pages ? { href: changed({ page: to > 1 && to }) } : { "aria-disabled": "true" }, label);
  const pager = [turn("Previous", page - 1), `Page ${number(page)} of ${number(pages)}`, turn("Next", page + 1)];
  const orders = Object.entries(ORDERS).map(([value, [words]]) => [value, words]);
  const shown = rows.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS);
  return [
    h(
      "div.tally",
      h("span.found", h("span", { role: "status" }, count), filtered && h("a", { href: testsAddress({}) }, "Clear filters")),
      tick("differs", "Differs between targets"),
      menu("order", "Order", orders),
    ),
    rows.length ? testsTable(shown) : h("div.card.empty", "No test matches."),
    pages > 1 && h("nav.pager", { "aria-label": "Pages" }, pager),
  ];
}

function testFilters() {
  const named = (all, values) => [["", all], ...values.map((value) => [value, value])];
  const outcomes = named("Any outcome", SHOWN.filter((outcome) => totals[outcome]));
  if (report.signatures.length) outcomes.splice(1, 0, ["red", "any failure"]);
  const changes = Object.entries(report.baseline?.kinds ?? {}).filter(([, kind]) => kind.count);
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

function testsTable(rows) {
  const cells = groupBy(report.cells, (cell) => cell.group);
  function square(row, target) {
    const result = row.find((each) => cellOf(each).target === target);
    if (result === undefined) {
      const cell = cells.get(cellOf(row[0]).group).find((each) => each.target === target);
      return h("td.none", cell && !cell.summary ? cell.status : "–");
    }
    const outcome = outcomeOf(result);
    const time = !NOT_RUN.has(outcome) && h("span.small", duration(report.ms[result]));
    return h("td", resultLink(result, h("span.target", target), badge(shownAs(result)), time));
  }
  function line({ row, fits }) {
    const telling = row
      .filter(fits)
      .reduce((worst, result) => (RANKS[outcomeOf(result)] < RANKS[outcomeOf(worst)] ? result : worst));
    const { cause, message } = moreOf(telling);
    const changes = distinct(row.flatMap((result) => moreOf(result).changes)).map((kind) =>
      tag(kind.replaceAll("-", " "), changeTone(kind)),
    );
    const about = h(
      "div.about",
      tag(dotted(cellOf(telling).group, entryOf(telling))),
      changes,
      tag(cause, "bad"),
      h("span.small", text(message).trim().split("\n")[0]),
    );
    return h(
      "tr",
      h("th", { scope: "row" }, resultLink(telling), about),
      report.targets.map((target) => square(row, target)),
    );
  }
  const head = h(
    "thead",
    h(
      "tr",
      ["Test", ...report.targets].map((name) => h("th", { scope: "col" }, name)),
    ),
  );
  return h(
    "div.card.scroll",
    h(
      report.targets.length > 4 ? "table.tests.wide" : "table.tests",
      { "aria-label": "Tests by targets" },
      head,
      h("tbody", rows.map(line)),
    ),
  );
}

addView("tests", { title: "Tests", draw: testsView, controls: testFilters, count: report.ids.length });
