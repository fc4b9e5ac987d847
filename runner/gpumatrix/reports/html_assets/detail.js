// One test, opened over whichever view is showing.

const closeTest = () => revise(address({ ...chosen(), ...NO_TEST }));
// A drag that begins or ends inside the panel is also a click on the dialog.
let outside = false;
const dialog = h("dialog", {
  "aria-labelledby": "opened-test",
  onpointerdown: (event) => (outside = event.target === dialog),
  onpointerup: (event) => (outside &&= event.target === dialog),
  onclick: (event) => outside && event.target === dialog && closeTest(),
  onclose: () => !dialog.open && chosen().test && closeTest(),
});

function showTest({ test, in: group, entry = "", on: target }) {
  if (!test) return dialog.close();
  const named = allRows().filter(([first]) => idOf(first) === test);
  const row = named.find(([first]) => !group || (cellOf(first).group === group && entryOf(first) === entry));
  const close = h("button", { type: "button", onclick: closeTest }, "Close");
  const head = h("header", h("h2", { id: "opened-test" }, testName(test)), close);
  const sheet = h("div.sheet", head, row ? testDetail(row, target) : absentTest(test, group, named));
  dialog.replaceChildren(keep(sheet, () => dialog.scrollTop, (top) => (dialog.scrollTop = top)));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  (dialog.querySelector("[aria-current=true]") ?? close).focus();
}

function testDetail(row, target) {
  const there = row.filter((result) => cellOf(result).target === target);
  const [result] = worstFirst(there.length ? there : row);
  function choice(cell) {
    const { results, ...why } = standing(row, cell);
    const name = h("strong", cell.target);
    if (!results.length) return lacking(why, name);
    const link = resultLink(results[0], name, results.map(resultBadge));
    link.setAttribute("aria-current", results.includes(result));
    return link;
  }
  const instead = `This report has no result of it on ${target}. Here is the one on ${cellOf(result).target}.`;
  return [
    h("nav.choices", { "aria-label": "Targets" }, cellsOf(row).map(choice)),
    target && !there.length && h("p.message.warn", instead),
    resultDetail(result),
  ];
}

// A link from another night's report may name a test that this one lacks.
function absentTest(test, group, elsewhere) {
  const absences = report.baseline?.absences.filter(([id]) => id === test) ?? [];
  const name = test.split("[")[0].split("::").at(-1);
  return [
    h("p.message.warn", `This report has no such test${elsewhere.length ? ` in the group ${group}` : ""}.`),
    absences.map(([, place, reason]) => h("p", `It ran on ${place} in the baseline: `, prose(reason), ".")),
    h("ul.mentions", elsewhere.map(([first]) => mention(first))),
    h("p", h("a", { href: testsAddress({ q: name }) }, `Search for ${name}`)),
  ];
}

function resultDetail(result) {
  const { message, waiver, tries = [] } = moreOf(result);
  const cards = report.gpuSets[report.gpuSet[result]].map((uuid) => gpus.get(uuid)).filter(Boolean);
  const [peak, ram] = [report.peak[result], report.ram[result]];
  const inherited =
    !ownPeakOf(result) && h("div.small", "The same as the test before it, which may have left it behind.");
  const facts = [
    ["Where", placeOf(result)],
    ["Time", !NOT_RUN.has(outcomeOf(result)) && duration(report.ms[result])],
    ["Peak GPU memory", peak && [memory(peak), cards[0] && ` of ${memory(cards[0].memory_mib)}`, inherited]],
    ["Peak RAM", ram && memory(ram)],
    [
      "GPU",
      cards.length &&
        cards.map((gpu) =>
          h("div", dotted(modelOf(gpu), gpu.host, `driver ${gpu.driver}`), h("div.small.id", gpu.uuid)),
        ),
    ],
    ["Cause", causeTag(result)],
    ["Waiver", text(waiver)],
    ["Recent runs", text(report.past[result]).length > 1 && pastStrip(text(report.past[result]))],
  ].filter(([, value]) => value);
  return [
    text(message) && h(`div.message.${toneOf(outcomeOf(result))}`, text(message)),
    storyOf(result) && h("p.story", storyOf(result)),
    advice(moreOf(result)),
    h(
      "dl",
      facts.map(([name, value]) => [h("dt", name), h("dd", value)]),
    ),
    metricsOf(result),
    h("h3", "Run it again"),
    command(reproOf(result)),
    text(moreOf(result).bisect) && [h("h3", "Find the commit"), command(text(moreOf(result).bisect))],
    tries.length > 0 && [h("h3", plural(tries.length, "attempt")), attempts(tries)],
  ];
}

function pastStrip(letters) {
  const outcomes = [...letters].map((letter) => report.letters[letter]);
  const marks = outcomes.map((outcome) => h(`span.${toneOf(outcome)}`, { title: outcome }, icon(outcome)));
  return h(
    "span.strip",
    { role: "img", "aria-label": `Oldest first: ${outcomes.join(", ")}` },
    marks,
    h("small.small", "this run"),
  );
}

function fileLink(path, label) {
  return h("a", { href: "./" + path.split("/").map(encodeURIComponent).join("/") }, label);
}

function attempts(tries) {
  const telling = tries.findLast((each) => RED.has(each.outcome) && !each.crowded) ?? tries.at(-1);
  function draw(tried) {
    const shown = tried.crowded && tried.outcome !== "passed" ? "crowded" : tried.outcome;
    const facts = dotted(
      duration(tried.ms ?? 0),
      tried.peak && `${memory(tried.peak)} of GPU memory`,
      tried.crowded && "shared its GPU, so this does not count",
      text(tried.remark),
    );
    const head = h(
      "div.head",
      h("strong", `#${tries.indexOf(tried) + 1}`),
      badge(shown, tried.outcome),
      h("span.small", facts),
    );
    const links = [
      tried.log && fileLink(tried.log, "Full log"),
      ...(tried.files ?? []).map((file) => fileLink(file, file.split("/").at(-1))),
    ];
    const quote = (title, content) => content && [h("h4", title), quoted(content)];
    const body = h(
      "div.body",
      quote("Traceback", text(tried.traceback)) || quote("Message", text(tried.message)),
      quote("Output", text(tried.output)),
      links.some(Boolean) && h("p.links", links),
    );
    const card = `card.entry.${toneOf(shown)}`;
    return body.hasChildNodes()
      ? h(`details.${card}`, { open: tried === telling }, h("summary", head), body)
      : h(`div.${card}`, head);
  }
  return list("div", tries, draw, 20);
}
