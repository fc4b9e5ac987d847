// The first screen: the grid, what is new, and what went wrong.

function overview() {
  const signatures = [...groupBy(notable, (result) => moreOf(result).signature)]
    .filter(([at]) => at !== undefined)
    .sort(([one], [other]) => one - other);
  const [fresh, old] = [false, true].map((wanted) => signatures.filter(([at]) => report.signatures[at].old === wanted));
  const blocking = report.audit.filter((finding) => finding.blocking).length;
  const strictly = h(
    "a",
    { href: changed({ view: "audit" }) },
    `${plural(blocking, "audit finding")} that --strict does not allow`,
  );
  const problems = blocking ? [...report.problems.map(prose), strictly] : report.problems.map(prose);
  return [
    problems.length > 0 && section("Problems with the run", list("div", problems, problem, 5)),
    grid(),
    Boolean(report.legend) && note(report.legend),
    report.coverage && coverage(report.coverage),
    report.baseline && sinceBaseline(),
    failures(report.baseline ? "New failures" : "Failures", fresh, 2),
    failures("Still failing", old, fresh.length ? 0 : 2),
    cellNotes("Needs attention", ["failed", "incomplete"]),
    notableMetrics(),
    withOutcome("Flaky", "flaky", (result) => text(moreOf(result).message)),
    withOutcome("Waived", "waived", (result) => text(moreOf(result).waiver)),
    report.baseline && otherChanges(),
    warnings(),
    cellNotes("Left out", ["unavailable", "deselected", "passed"]),
  ];
}

const problem = (words) => h("div.card.entry.warn", h("div.head.problem", icon("incomplete"), h("span.lines", words)));

function grid() {
  const byTarget = groupBy(report.cells, (cell) => cell.target);
  const columns = report.targets.map((target) => ({ target, cells: byTarget.get(target) ?? [] }));
  const models = (cells) => distinct(cells.flatMap((cell) => cell.gpus).map(modelOf)).join(", ");

  function heading({ target, cells }) {
    const versions = (label, found) => found.length > 0 && `${label}\u00a0${found.join(", ")}`;
    const drivers = distinct(cells.flatMap((cell) => cell.gpus).map((gpu) => gpu.driver));
    const loaded = distinct(cells.flatMap((cell) => cell.loaded_cuda?.split(", ") ?? []));
    const ran = cells.some((cell) => cell.summary);
    const th = h(
      "th",
      { scope: "col" },
      h("span.name", target),
      h("span.model", models(cells) || (ran ? "no GPU" : "nothing ran")),
      h("span.small", dotted(versions("driver", drivers), versions("CUDA", loaded))),
    );
    th.style.width = `${100 / columns.length}%`;
    return th;
  }

  function square({ target, cells }, group) {
    const cell = cells.find((each) => each.group === group);
    if (!cell) return h("td.none", h("span", { title: "This group does not list this target" }, "–"));
    const own = models([cell]);
    const content = [
      h("span.target", target),
      h(
        "span.top",
        h("span.status", icon(cell.status), cell.status),
        cell.seconds > 0 && h("span.small", duration(cell.seconds * 1000)),
      ),
      cell.summary && h("span.counts", unbroken(cell.summary)),
      cell.reason && h("span.small.reason", { title: cell.reason }, prose(cell.reason)),
      own !== models(cells) && h("span.small", own),
      outcomeBar(cell.shown),
    ];
    const classes = `square.${cell.status}.${toneOf(cell.status)}`;
    return h(
      "td",
      cell.summary
        ? h(`a.${classes}`, { href: testsAddress({ target, group }) }, content)
        : h(`div.${classes}`, content),
    );
  }

  const rows = report.groups.map((group) =>
    h(
      "tr",
      h("th", { scope: "row" }, group),
      columns.map((column) => square(column, group)),
    ),
  );
  const head = h("thead", h("tr", h("td"), columns.map(heading)));
  return (
    rows.length > 0 &&
    h("div.card.scroll", h("table.grid", { "aria-label": "Groups by targets" }, head, h("tbody", rows)))
  );
}

const COVERAGE_TONES = { reached: "good", missed: "bad", unknown: "warn" };

function coverage({ status, summary, notes, files }) {
  const links = Object.entries(files).map(([kind, path]) => fileLink(kind === "html" ? `${path}/index.html` : path, kind));
  const head = h("div.head", tag(status, COVERAGE_TONES[status]), h("span.lines", prose(summary)), links);
  return section("Coverage", h("div.card.padded", head, notes.map((words) => note(prose(words)))));
}

const [GONE, NEVER_PASSED] = ["no-longer-runs", "never-passed"];
const CHANGE_TONES = { "new-failure": "bad", "still-failing": "bad", fixed: "good" };
const changeTone = (kind) => CHANGE_TONES[kind] ?? "warn";

function sinceBaseline() {
  const { name, kinds, shifts } = report.baseline;
  const figures = Object.entries(kinds).map(([kind, { title, count }]) => {
    const content = [h("strong", number(count)), title];
    if (!count) return h("div.figure", content);
    // Tests that are gone have no row in the table, so their figure leads to their own list.
    if (kind !== GONE)
      return h(`a.figure.${changeTone(kind)}`, { href: testsAddress({ change: kind }) }, content);
    const onclick = () => document.getElementById("absences").scrollIntoView();
    return h("button.figure.warn", { type: "button", onclick }, content);
  });
  const shift = ([words, cells]) => h("li", h("span.id", words.replace(" -> ", " → ")), h("span.small", cells));
  const underneath = shifts.length
    ? list("ul.shifts", shifts, shift, 6)
    : note("Nothing: no GPU, driver, image or package that both reports name differs.");
  return section(
    `Since ${name}`,
    h("div.since", h("div.figures", figures), h("div.card.padded", h("h3", "Changed underneath"), underneath)),
  );
}

function failures(title, signatures, opened) {
  const draw = (signature) => failure(signature, signatures.slice(0, opened).includes(signature));
  return signatures.length > 0 && section(title, list("div", signatures, draw, 20));
}

// The first of each target come first, so that a few stand for all.
function targetsInTurn(results) {
  const byTarget = [...groupBy(results, (result) => cellOf(result).target).values()];
  const turns = byTarget.flatMap((each) => each.map((result, turn) => [turn, result]));
  return turns.sort(([one], [other]) => one - other).map(([, result]) => result);
}

// Closed, a card still names its tests, and says whose each message is.
function failureSummary(results, pattern) {
  const [first] = results;
  const rest = (members, shown, noun) => members.length > shown && h("div.small", `and ${plural(members.length - shown, noun)}`);
  const tests = [...groupBy(results, (result) => report.test[result]).values()];
  const never = results.filter((result) => moreOf(result).changes?.includes(NEVER_PASSED));
  const neverWords = never.length < results.length ? `${number(never.length)} never` : tests.length > 1 ? "have never" : "has never";
  const headlines = distinct(results.map(headlineOf));
  const versions = [...groupBy(results, (result) => text(moreOf(result).own))];
  const shown = Math.max(3, new Set(results.map((result) => cellOf(result).target)).size);
  const version = ([own, alike]) => h("div.headline", h("strong", targetsOf(alike)), " ", own || headlineOf(alike[0]));
  return h(
    "summary",
    h(
      "div.head",
      badge(outcomeOf(first), `${number(results.length)} ${outcomeOf(first)}`),
      causeTag(first),
      h("strong.pattern", pattern || `on ${targetsOf(results)}`),
      never.length > 0 && tag(`${neverWords} passed on ${targetsOf(never)}`, "warn"),
    ),
    h("div.names", tests.slice(0, 3).map(([result]) => testName(idOf(result))), rest(tests, 3, "more test")),
    (headlines.length === 1 || versions.length === 1) && h("div.headline", headlineOf(first)),
    versions.length > 1 && [versions.slice(0, shown).map(version), rest(versions, shown, "other message")],
  );
}

function failure([at, members], open) {
  const { pattern, excerpt } = report.signatures[at];
  const results = targetsInTurn(members);
  const [first] = results;
  const several = results.some((result) => report.test[result] !== report.test[first]);
  const all =
    results.length > 5 &&
    h("p", h("a", { href: testsAddress({ failure: at + 1 }) }, `All ${number(results.length)} in the table`));
  const body = h(
    "div.body",
    h("ul.mentions", results.slice(0, 5).map((result) => mention(result, several && text(moreOf(result).own)))),
    all,
    advice(moreOf(first)),
    results.length > 1 && h("h4", `The first of these, on ${placeOf(first)}`),
    excerpt && quoted(excerpt),
    command(reproOf(first)),
    text(moreOf(first).bisect) && [h("h4", "Find the commit"), command(text(moreOf(first).bisect))],
  );
  return h("details.card.entry.bad", { open }, failureSummary(results, pattern), body);
}

function mention(result, words) {
  const story = storyOf(result) && h("span.story", storyOf(result));
  const cause = !RED.has(outcomeOf(result)) && causeTag(result); // a failure's card has its cause
  const head = h("div.head", resultLink(result), tag(placeOf(result)), cause, story);
  return h("li", head, words && h("div.small.reason", words));
}

function mentions(title, results, words = () => "") {
  const draw = (result) => mention(result, words(result));
  return results.length > 0 && section(title, h("div.card.padded", list("ul.mentions", results, draw)));
}

const withOutcome = (title, outcome, words) =>
  mentions(
    title,
    notable.filter((result) => outcomeOf(result) === outcome),
    words,
  );

function otherChanges() {
  const { kinds, absences } = report.baseline;
  const changed = (kind) =>
    mentions(
      kinds[kind].title,
      notable.filter((result) => moreOf(result).changes?.includes(kind)),
    );
  const values = ([id, place, reason]) => [testName(id), place, prose(reason)];
  const gone =
    absences.length > 0 && section(kinds[GONE].title, table(["Test", "Where", "Why"], absences, values));
  if (gone) gone.id = "absences";
  return [changed("fixed"), gone, changed("slower"), changed("hungrier")];
}

function warnings() {
  const values = ({ category, message, place, targets, tests, examples }) => [
    [h("strong", category), h("div.lines", message), h("div.small.id", place)],
    targets.join(", "),
    tests ? [plural(tests, "test"), examples.map((id) => h("div.small", testName(id)))] : "collection",
  ];
  const { warnings: kinds } = report;
  return kinds.length > 0 && section("Warnings", table(["Warning", "Targets", "Raised by"], kinds, values, 20));
}

function cellNotes(title, statuses) {
  const cells = statuses.flatMap((status) =>
    report.cells.filter((cell) => cell.status === status && (cell.reason || cell.detail)),
  );
  const alike = [...groupBy(cells, (cell) => JSON.stringify([cell.status, cell.reason, cell.detail])).values()];
  function draw(same) {
    const { status, reason, detail } = same[0];
    const link = ({ target, group, counts: { missing } }) =>
      missing > 0 &&
      h("a", { href: testsAddress({ outcome: "missing", target, group }) }, `${plural(missing, "test")} without a result`);
    const head = h("div.head", badge(status), same.map((cell) => [h("strong", `${cell.target}/${cell.group}`), link(cell)]));
    return h(
      `div.card.entry.${toneOf(status)}`,
      head,
      h("div.body", reason && h("p.lines", prose(reason)), detail && quoted(detail)),
    );
  }
  return alike.length > 0 && section(title, list("div", alike, draw, 20));
}

addView("", { title: "Overview", draw: overview });
