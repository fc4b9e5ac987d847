// The views, and the reader's way through them. One press of Back undoes one step.
//
// To add a view, call addView in a file of its own, and name that file in html_report.py:
//
//   addView("name", { title: "Name", draw: (choice) => [...elements], count: 3, controls: () => [...elements] });
//
// A view holds no state. What the reader has chosen is in the address: draw gets it, and is called again whenever it
// changes. To change it, link to changed({ key: value }), or show a menu(), tick() or searchBox() for the key. Tabs keep
// every key, so views share those with one name. The optional controls stay in place above what is redrawn, which a
// searchBox needs. Back also restores the scrolling, each <details>, and how much of a list() or table() was shown.
// For anything else that it should restore, call keep().

const VIEWS = new Map();
const addView = (name, view) => VIEWS.set(name, view);

const NO_TEST = { test: "", in: "", entry: "", on: "" };
const chosen = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const address = (choice) => "#" + new URLSearchParams(Object.entries(choice).filter(([, value]) => value).sort());
const changed = (changes) => address({ ...chosen(), ...NO_TEST, page: "", ...changes });
const testsAddress = (filters) => address({ view: "tests", ...filters });

function resultAddress(result) {
  const { group, target } = cellOf(result);
  return address({ ...chosen(), test: idOf(result), in: group, entry: entryOf(result), on: target });
}

// A step's entry in the history has `from`, the address before it, and `look`, which is how the reader left the page.
const record = (method, state, hash) => history[method](state, "", new URL(hash, location.href));
let afterBack = null; // going back takes a moment, and what the reader does meanwhile waits here

function go(to, state = {}) {
  if (afterBack) return afterBack.push(() => go(to, state));
  const from = address(chosen());
  if (to === from) return;
  saveLook();
  record("pushState", { ...state, from }, to);
  show();
}

// Changes the present step, and adds none. A step that this undoes is taken back, or Back would seem to do nothing.
function revise(to) {
  if (afterBack) return afterBack.push(() => revise(to));
  if (to === history.state?.from) {
    afterBack = [];
    return history.back();
  }
  record("replaceState", { ...history.state, look: null }, to);
  show();
}

function arrive() {
  clearTimeout(saving);
  const look = history.state?.look;
  show();
  if (look) restoreLook(look);
  const waiting = afterBack ?? [];
  afterBack = null;
  waiting.forEach((act) => act());
}

function follow(event) {
  saveLook(); // a link may lead to a log
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  (link.closest("dialog nav") ? revise : go)(link.getAttribute("href"));
}

// All that is typed into a box is one step, until the reader presses Enter or leaves it.
function choose(control, value = control.type === "checkbox" ? control.checked && "1" : control.value) {
  if (afterBack) return afterBack.push(() => choose(control, value));
  const [to, typed] = [changed({ [control.name]: value }), control.type === "search" && control.name];
  if (typed && history.state?.typed === typed) revise(to);
  else go(to, { typed });
}

const endTyping = () => history.replaceState({ ...history.state, typed: false }, "");

const keepers = new WeakMap();
let saving;

// `read` gives a plain value, and `write` is given it when the reader comes back.
function keep(element, read, write) {
  keepers.set(element, { read, write });
  element.dataset.kept = "";
  return element;
}

// An address always gives the same elements, so each is known by its place.
function placeIn(element) {
  const parent = element.parentElement;
  return element === document.body ? [] : [...placeIn(parent), [...parent.children].indexOf(element)];
}

function saveLook() {
  clearTimeout(saving);
  if (afterBack) return;
  const parts = [...document.querySelectorAll("[data-kept]")].map((each) => [placeIn(each), keepers.get(each).read()]);
  history.replaceState({ ...history.state, look: { parts, top: scrollY } }, "");
}

// Browsers limit how often the history may change.
function saveLookSoon() {
  clearTimeout(saving);
  saving = setTimeout(saveLook, 200);
}

function restoreLook({ parts, top }) {
  // A list gets its length before its rows are opened.
  for (const [place, value] of parts.toSorted(([one], [other]) => one.length - other.length))
    keepers.get(place.reduce((element, at) => element?.children[at], document.body))?.write(value);
  scrollTo(0, top);
}

function startSteps() {
  history.scrollRestoration = "manual";
  addEventListener("popstate", arrive);
  addEventListener("click", follow);
  for (const name of ["scroll", "toggle", "pointerup", "keyup"]) addEventListener(name, saveLookSoon, true);
  arrive();
}
