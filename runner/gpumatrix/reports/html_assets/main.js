// The frame around the views, and what leads from the address to a view.

const [controls, content] = [h("div"), h("div.view")];
const main = h("main", { tabindex: -1 }, controls, content);
const tabs = new Map(
  [...VIEWS].map(([name, { title, count }]) => [name, h("a", title, count > 0 && h("span.count", number(count)))]),
);
let drawn = {};

function show() {
  const choice = chosen();
  const name = VIEWS.has(choice.view) ? choice.view : "";
  const [view, beneath] = [VIEWS.get(name), address({ ...choice, ...NO_TEST })];
  if (beneath !== drawn.beneath) {
    const focused = main.contains(document.activeElement) && document.activeElement;
    if (name !== drawn.name) controls.replaceChildren(h("div", view.controls?.()));
    content.replaceChildren(h("div", view.draw({ ...choice, ...NO_TEST })));
    const fields = [...main.querySelectorAll("[name]")];
    fields.forEach((field) => setField(field, choice[field.name] ?? ""));
    const field = name === drawn.name && fields.find((each) => each.name === focused.name);
    if (focused) (field || main).focus({ preventScroll: true });
    if (!field) scrollTo(0, 0);
    tabs.forEach((tab, each) => {
      tab.href = changed({ view: each, page: choice.page });
      tab.setAttribute("aria-current", each === name && "page");
    });
    drawn = { name, beneath };
  }
  showTest(choice);
}

// The reader's choice outlasts the page, until it is the system's again.
function setTheme(wanted) {
  const system = prefersDark.matches ? "dark" : "light";
  try {
    if (wanted) localStorage.setItem("gpumatrix-theme", wanted === system ? "" : wanted);
    wanted ??= localStorage.getItem("gpumatrix-theme");
  } catch {
    // Previews of artifacts may have no storage.
  }
  const theme = (document.documentElement.dataset.theme = wanted || system);
  themeButton.textContent = theme === "dark" ? "Light" : "Dark";
  main.querySelectorAll("canvas").forEach((canvas) => canvas.dispatchEvent(new Event("redraw")));
}

// The headline counts what ran, so the rest is set apart here.
function allCounts() {
  const link = (outcome) =>
    h("a", { href: testsAddress({ outcome }) }, badge(outcome, `${number(totals[outcome])} ${outcome}`));
  const present = SHOWN.filter((outcome) => totals[outcome]);
  const parts = groupBy(present, (outcome) => (NOT_RUN.has(outcome) || outcome === "reused" ? "did not run" : "ran"));
  function part(words) {
    const outcomes = parts.get(words) ?? [];
    const count = outcomes.reduce((sum, outcome) => sum + totals[outcome], 0);
    return count > 0 && h("span", parts.size > 1 && h("span.small", `${number(count)} ${words}:`), outcomes.map(link));
  }
  return resultCount > 0 && h("div.totals", h("strong", wholeAmount()), part("ran"), part("did not run"));
}

function banner() {
  const [word, rest] = report.sentence.split(/(?<=:) (.*)/);
  const sentence = unbroken(rest).split(report.caveat).flatMap((piece, at) => [at > 0 && h("mark.warn", report.caveat), piece]);
  const facts = dotted(
    report.commit && `commit ${report.commit.slice(0, 10)}`,
    report.started && moment(report.started),
    report.runs.length > 1 && `${report.runs.length} runs merged`,
  );
  return h(
    `header.banner.${toneOf(report.status)}`,
    h(
      "div.brand",
      h("strong", { title: `Version ${report.gpumatrix}` }, "gpumatrix"),
      h("span.small", facts),
      themeButton,
    ),
    h(
      "div.verdict",
      h("span.seal", icon(report.status)),
      h("div", h("h1", h("span", word), " ", sentence), allCounts()),
    ),
    h("nav.tabs", { "aria-label": "Views" }, [...tabs.values()]),
  );
}

function searchOnSlash(event) {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || dialog.open || event.target.matches("input[type=search]"))
    return;
  event.preventDefault();
  if (!main.querySelector("input[type=search]")) go(changed({ view: "tests" }));
  main.querySelector("input[type=search]").focus();
}

const themeButton = h("button", {
  type: "button",
  title: "Change the theme",
  onclick: () => setTheme(themeButton.textContent.toLowerCase()),
});
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme());
setTheme();
document.getElementById("plain").replaceWith(banner(), main, dialog);
addEventListener("keydown", searchOnSlash);
startSteps();
