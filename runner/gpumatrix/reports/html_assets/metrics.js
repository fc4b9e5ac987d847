// The numbers that tests gave: their distances to the tolerances, and their metrics. A row sets the targets side by side.

const METRIC_VIEWS = {
  tolerances: ["Tolerances", "Each test's worst error, as a share of what its comparison allows. Above 100% it fails."],
  metrics: ["Metrics", "Each value is compared with earlier runs on the same model of GPU. A line shows those runs."],
};
const measuredViews = Object.entries(report.metrics);

const metricAddress = ({ test, group, entry }, on = "") => address({ ...chosen(), test, in: group, entry, on });

// So that noise looks flat, the scale is at least the whole tolerance, or a fifth of the values.
function sparkline(series, isShare) {
  const values = series.map(([value]) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const span = Math.max(high - low, isShare ? 1 : Math.abs(high) / 5) || 1;
  const points = values.map((value, at) => [2 + (60 * at) / (values.length - 1), 9 - (14 * (value - (low + high) / 2)) / span]);
  const [svg, title, line, dot] = ["svg", "title", "path", "path"].map((name) =>
    document.createElementNS("http://www.w3.org/2000/svg", name),
  );
  title.textContent = `Oldest first: ${series.map(([, words]) => words).join(", ")}`;
  line.setAttribute("d", `M${points.join("L")}`);
  dot.setAttribute("d", `M${points.at(-1)}h0`);
  Object.entries({ viewBox: "0 0 64 18", role: "img", class: "sparkline" }).forEach((pair) => svg.setAttribute(...pair));
  svg.append(title, line, dot);
  return svg;
}

function reading({ value, share = 0, tone, remarks, series }, isShare) {
  const fill = h("span");
  fill.style.width = `${100 * share}%`;
  return h(
    `span.reading.${tone}`,
    h("span.head", h("strong", value), series && sparkline(series, isShare)),
    isShare && h("span.bar.meter", fill),
    remarks && h("span.small", remarks),
  );
}

function metricTable(view, rows, first) {
  const targets = report.targets.filter((target) => rows.some((row) => row.on.some((each) => each.target === target)));
  function values(row) {
    const name = [
      h("a.result", { href: metricAddress(row, row.on.find((each) => each.tone !== "quiet")?.target) }, testName(row.test)),
      h("div.about", tag(dotted(row.group, row.entry)), view === "metrics" && h("strong.small", row.name)),
    ];
    const squares = targets.map((target) => {
      const found = row.on.find((each) => each.target === target);
      const link = { href: metricAddress(row, target), title: found?.about };
      return found ? h("a.result", link, reading(found, view === "tolerances")) : h("span.none", "–");
    });
    return [name, ...squares];
  }
  return h("div.metrics", table(["Test", ...targets], rows, values, first));
}

function metricView(view, { kinds, rows }, { q = "", group, target, only }) {
  const [words, all] = [q.toLowerCase().split(/\s+/).filter(Boolean), kinds.at(-1)];
  const kind = kinds.find((each) => each.kind === only) ?? all;
  const fits = (row) =>
    (!group || row.group === group) &&
    (!target || row.on.some((each) => each.target === target)) &&
    words.every((word) => `${row.test} ${row.entry} ${row.name}`.toLowerCase().includes(word));
  const found = kind.rows.map((at) => rows[at]).filter(fits);
  const chip = (each) =>
    h(
      `a.button.${each.tone}`,
      { href: changed({ only: each !== all && each.kind }), "aria-current": String(each === kind) },
      `${number(each.count)} ${each.words}`,
    );
  return [
    h("div.tally.kinds", [all, ...kinds.slice(0, -1).filter((each) => each.count || each === kind)].map(chip)),
    note(
      METRIC_VIEWS[view][1],
      found.length < kind.rows.length && ` The filters leave ${number(found.length)}.`,
      kind.rows.length < kind.count && ` This page has the first ${number(kind.rows.length)}, and report.json has all.`,
    ),
    found.length ? metricTable(view, found, 50) : h("div.card.empty", "Nothing matches."),
  ];
}

// For the overview: only what asks for a look. A comparison that is over its limit is among the failures.
function notableMetrics() {
  return measuredViews.flatMap(([view, { kinds, rows }]) =>
    kinds
      .filter(({ kind, count }) => count && ["near", "moved", "worse"].includes(kind))
      .map(({ kind, words, count, rows: places }) =>
        section(
          h("a.result", { href: address({ view, only: kind }) }, `${METRIC_VIEWS[view][0]}: ${number(count)} ${words}`),
          metricTable(view, places.map((at) => rows[at]), 3),
        ),
      ),
  );
}

// For a test's panel.
function metricsOf(result) {
  const { group, target } = cellOf(result);
  return measuredViews.map(([view, { rows }]) => {
    const own = rows.filter((row) => row.test === idOf(result) && row.group === group && row.entry === entryOf(result));
    const about = (row) => row.on.find((each) => each.target === target)?.about;
    const draw = (row) => [
      h("h3", view === "tolerances" ? "Share of the tolerance used" : row.name),
      h("div.readings", row.on.map((each) => h("div", h("span.small", each.target), reading(each, view === "tolerances")))),
      about(row) && h("p.small", `On ${target}: ${about(row)}.`),
    ];
    return own.map(draw);
  });
}

for (const [view, data] of measuredViews) {
  const any = (words, names) => [["", words], ...names.map((name) => [name, name])];
  const controls = () =>
    h(
      "div.filters",
      { role: "search" },
      searchBox("q", "Search tests ( / )"),
      menu("group", "Group", any("Any group", report.groups)),
      menu("target", "Target", any("Any target", report.targets)),
    );
  addView(view, { title: METRIC_VIEWS[view][0], draw: (choice) => metricView(view, data, choice), controls });
}
