// One test, opened over whichever view is showing.

const closeTest = () => revise(address({ ...chosen(), ...NO_TEST }));
// A drag that begins or ends inside the panel is also a click on the dialog.
let outside = false;
const dialog = h("dialog", {
  "aria-labelledby": "opened-test",
  onpointerdown: (event) => (outside = event.target === dialog),
  onpointerup: (event) => (outside &&= event.target === dialog),
  onclick: (event) => outside && event.target === dialog && closeTest(),
  oncancel: (event) => {
    event.preventDefault();
    closeTest();
  },
});

function showTest({ test, in: group, entry = "", on: target }) {
  const isWanted = ([first]) =>
    idOf(first) === test && (!group || cellOf(first).group === group) && entryOf(first) === entry;
  const row = test && allRows().filter(isWanted).flat();
  if (!row?.length) return dialog.close();
  const there = row.filter((result) => cellOf(result).target === target);
  const candidates = there.length ? there : row;
  const result = candidates.find((each) => RED.has(outcomeOf(each))) ?? candidates[0];
  const choices = row.map((each) => {
    const link = resultLink(each, h("strong", cellOf(each).target), badge(shownAs(each)));
    link.setAttribute("aria-current", each === result);
    return link;
  });
  const close = h("button", { type: "button", onclick: closeTest }, "Close");
  const head = h("header", h("h2", { id: "opened-test" }, testName(test)), close);
  dialog.replaceChildren(
    h("div.sheet", head, h("nav.choices", { "aria-label": "Targets" }, choices), resultDetail(result)),
  );
  keep(dialog.firstChild, () => dialog.scrollTop, (top) => requestAnimationFrame(() => (dialog.scrollTop = top)));
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("[aria-current=true]").focus();
}

function resultDetail(result) {
  const { cause, message, waiver, tries = [] } = moreOf(result);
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
    ["Cause", tag(cause, "bad")],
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
    h("h3", "Run it again"),
    command(reproOf(result)),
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
    const facts = dotted(
      duration(tried.ms ?? 0),
      tried.peak && memory(tried.peak),
      tried.crowded && "shared its GPU, so this does not count",
      text(tried.remark),
    );
    const head = h(
      "div.head",
      h("strong", `#${tries.indexOf(tried) + 1}`),
      badge(tried.outcome),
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
    const card = `card.entry.${toneOf(tried.outcome)}`;
    return body.hasChildNodes()
      ? h(`details.${card}`, { open: tried === telling }, h("summary", head), body)
      : h(`div.${card}`, head);
  }
  return list("div", tries, draw, 20);
}
