// What the views are built from. Text only ever enters the page as a text node or an attribute's value.

function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(children.shift())) {
      if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
      else if (value !== false && value != null) element.setAttribute(key, value);
    }
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  if (tag === "details") keep(element, () => element.open, (open) => (element.open = open));
  return element;
}

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 1 0 0-12.5";
// For each outcome and status: its colour, and a shape for those who cannot go by that.
const LOOKS = {
  passed: ["good", "M3 8.5l3.3 3.3L13 4.7"],
  xfailed: ["quiet", "M3 8.5l3.3 3.3L13 4.7"],
  failed: ["bad", "M4 4l8 8M12 4l-8 8"],
  crashed: ["bad", "M9 1.8L3.5 9H8l-1 5.2L12.5 7H8z"],
  timeout: ["bad", RING + "M8 4.7V8l2.3 1.5"],
  missing: ["warn", "M5.5 5.5a2.5 2.5 0 1 1 3.7 2.2C8.4 8.2 8 8.6 8 9.7M8 12.8v.1"],
  incomplete: ["warn", "M8 2L1.5 13.5h13zM8 6.5v3M8 11.5v.1"],
  crowded: ["warn", "M4 4l8 8M12 4l-8 8"], // an attempt that is not held against its test
  flaky: ["odd", "M1.5 9.5C3 4.5 5.5 4.5 8 8s5 3.5 6.5-1.5"],
  waived: ["odd", "M4 14V2.5h8.5l-2 3 2 3H4"],
  skipped: ["quiet", "M3 4l4 4-4 4M9 4l4 4-4 4"],
  reused: ["quiet", "M2.5 8a5.5 5.5 0 1 0 1.8-4.1M4 1.5v2.8h2.8"],
  unfit: ["quiet", RING + "M3.6 12.4l8.8-8.8"],
  unavailable: ["quiet", RING + "M3.6 12.4l8.8-8.8"],
  deselected: ["quiet", "M4 8h8"],
};
const toneOf = (word) => LOOKS[word][0];

function icon(word) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", LOOKS[word][1]);
  svg.append(path);
  return svg;
}

const number = (value) => value.toLocaleString("en-US");
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const memory = (mib) => (mib < 1024 ? `${number(mib)} MiB` : `${(mib / 1024).toFixed(1)} GiB`);
const unbroken = (phrases) => phrases.replace(/(?<=\d) (?=[a-z])/g, "\u00a0");
const dotted = (...phrases) => phrases.filter(Boolean).join(" · ");
const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)}ms`;
  if (ms < 9950) return `${(ms / 1000).toFixed(1)}s`;
  const seconds = Math.round(ms / 1000);
  const minutes = Math.floor(seconds / 60);
  const twoDigits = (value) => String(value % 60).padStart(2, "0");
  if (minutes >= 60) return `${Math.floor(minutes / 60)}h${twoDigits(minutes)}m`;
  return minutes ? `${minutes}m${twoDigits(seconds)}s` : `${seconds}s`;
}

const badge = (word, label = word) => h(`span.badge.${toneOf(word)}`, icon(word), label);
const tag = (label, tone = "quiet") => label && h(`span.tag.${tone}`, label);
const note = (...content) => h("p.note", content);
const section = (title, ...content) => h("section", h("h2", title), content);
// Reuse must not make a skip look like a pass.
const resultBadge = (result) =>
  moreOf(result).reused && outcomeOf(result) !== "passed" ? badge("reused", `reused: ${outcomeOf(result)}`) : badge(shownAs(result));
const causeTag = (result) => tag(moreOf(result).cause, toneOf(outcomeOf(result)));
// A test on three targets is one test, and three results. Both are given wherever they differ.
const wholeAmount = () =>
  plural(report.ids.length, "test") + (resultCount > report.ids.length ? `, ${plural(resultCount, "result")}` : "");
// In gpumatrix's own sentences, backticks mark code.
const prose = (sentence) => sentence.split(/`([^`\n]+)`/).map((piece, at) => (at % 2 ? h("code", piece) : piece));
const advice = ({ cause, advised }) =>
  adviceFor(cause) && [
    h("p.advice", h("strong", "Advice "), prose(adviceFor(cause))),
    text(advised) && command(text(advised)),
  ];

function testName(id) {
  const split = id.indexOf("::");
  if (split < 0) return h("span.id", id);
  return h("span.id", h("span.file", id.slice(0, split + 2)), h("wbr"), id.slice(split + 2));
}

const resultLink = (result, ...content) =>
  h("a.result", { href: resultAddress(result) }, content.length ? content : testName(idOf(result)));

// Stands where a test has no result, and leads to that of its file if that is why.
function lacking({ words, because }, label) {
  if (because === undefined) return h("span.lacking", label, words);
  return h(`a.lacking.${toneOf(outcomeOf(because))}`, { href: resultAddress(because) }, label, words);
}

// Each of these stands for one key of the address. A menu's options are pairs of a value and its words.
const onChoice = (event) => choose(event.target);
const tick = (name, label) => h("label", h("input", { type: "checkbox", name, onchange: onChoice }), label);

function searchBox(name, placeholder) {
  const events = { oninput: onChoice, onchange: endTyping };
  return h("input", { type: "search", name, "aria-label": "Search", autocomplete: "off", placeholder, ...events });
}

function menu(name, label, options) {
  const drawn = options.map(([value, words]) => h("option", { value }, words));
  return h("select", { name, "aria-label": label, onchange: onChoice }, drawn);
}

function setField(field, value) {
  if (field.type === "checkbox") field.checked = Boolean(value);
  else if (field.value !== value) field.value = value;
  if (!field.options) return;
  // A link may ask for what this report lacks, and no filter may work unseen.
  if (field.selectedIndex < 0) field.add(new Option(value, value, false, true));
  field.hidden = field.length < 2;
}

function quoted(content) {
  const tone = (line) => (/^E {2,}/.test(line) ? "span.error" : /^> {2,}/.test(line) ? "span.pointed" : null);
  const lines = content.split(/(?<=\n)/).map((line) => (tone(line) ? h(tone(line), line) : line));
  return h("pre", { tabindex: 0 }, lines);
}

function command(line) {
  const code = h(
    "code",
    line.split(/(?<= )/).map((word) => h("span", word)),
  ); // so that no line ends inside a flag
  const button = h("button", { type: "button", "aria-live": "polite", onclick: copy }, "Copy");
  async function copy() {
    try {
      await navigator.clipboard.writeText(line);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
  return h("div.command", code, button);
}

function outcomeBar(counts) {
  const pieces = SHOWN.filter((outcome) => counts[outcome]).map((outcome) => {
    const piece = h(`span.${toneOf(outcome)}`);
    piece.style.flexGrow = counts[outcome];
    return piece;
  });
  return pieces.length > 0 && h("span.bar", { "aria-hidden": "true" }, pieces);
}

// The first few members, and a button for more.
function some(container, members, draw, first) {
  let shown = 0;
  const button = h("button.more", { type: "button", onclick: () => extend(100) });
  function extend(count) {
    container.append(...members.slice(shown, shown + count).map(draw));
    shown += count;
    button.textContent = `Show more (${number(members.length - shown)} left)`;
    button.hidden = shown >= members.length;
  }
  extend(first);
  keep(container, () => shown, (count) => count > shown && extend(count - shown));
  return button;
}

function list(name, members, draw, first = 10) {
  const container = h(name);
  return [container, some(container, members, draw, first)];
}

// At phone width each row becomes a block, in which a value stands beside its heading.
function table(headings, members, values, first = 10) {
  const body = h("tbody");
  const row = (member) =>
    h(
      "tr",
      values(member).map((value, at) => h("td", { "data-label": headings[at] }, value)),
    );
  const button = some(body, members, row, first);
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((heading) => h("th", { scope: "col" }, heading)),
    ),
  );
  return [h("div.card.scroll", h("table.records", head, body)), button];
}
