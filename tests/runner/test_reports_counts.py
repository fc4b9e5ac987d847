"""Every count on the page, in the terminal and in Markdown is what the results in report.json add up to."""

import json
import random
import re
from collections import Counter
from urllib.parse import parse_qsl

import pytest

from gpumatrix.output.folder import is_ours
from gpumatrix.reports.formats import write_reports
from gpumatrix.reports.terminal import render_summary
from support.random_verdicts import random_verdict
from support.verdicts import verdict

RED, IDLE = {"failed", "crashed", "timeout"}, {"skipped", "unfit", "missing", "reused"}
PHRASE = re.compile(r"(\d+)\s(passed|failed|crashed|timeout|flaky|waived|xfailed|skipped|unfit|missing|reused)")
CHANGES = {
    "New failures": "new-failure",
    "Still failing": "still-failing",
    "Fixed": "fixed",
    "Much slower": "slower",
    "Much hungrier": "hungrier",
}
# It reads the overview, and then the table behind each link and each choice of a menu.
READ_PAGE = """async () => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const words = (element) => element.textContent.replaceAll("\\u00a0", " ");
  const open = (hash) => {
    history.replaceState(null, "", hash);
    dispatchEvent(new PopStateEvent("popstate"));
  };
  const links = () => all("a[href*='view=tests']:not(.tabs a)").map((link) => [link.hash, words(link)]);
  document.body.hidden = true; // laying out each table would take most of the time
  all("button.more").forEach((button) => button.click());
  const counted = (section) =>
    all("summary .badge", section).reduce((sum, each) => sum + parseInt(words(each)), 0) ||
    all("li, tbody tr", section).length;
  const page = {
    sentence: words(all("h1")[0]),
    totals: all(".totals strong, .totals .small").map(words),
    tabs: all(".tabs a").map(words),
    grid: all(".grid tbody tr").map((row) => all(".counts", row).map(words).join()),
    figures: Object.fromEntries(all(".figure").map((each) => [each.lastChild.data, parseInt(words(each))])),
    sections: Object.fromEntries(all("section").map((each) => [words(each.firstChild), counted(each)])),
    links: links(),
  };
  open("#view=audit");
  page.links.push(...links().filter(([hash]) => hash.includes("waiver=")));
  open("#view=tests");
  for (const option of all(".filters option + option"))
    page.links.push([`#${option.parentElement.name}=${option.value}&view=tests`, ""]);
  function table(hash) {
    open(hash);
    const squares = all("td:not(.unmatched) > a.result").length;
    return [words(all("[role=status]")[0]), all("tbody tr").length, squares, all(".found .badge").map(words).join()];
  }
  const known = {};
  page.tables = page.links.map(([hash]) => (known[hash] ??= table(hash)));
  return page;
}"""


def word_for(result):
    return "reused" if "reused" in result else result["outcome"]


def changes_of(result):
    past = result.get("past")
    never = past and not past["ever_passed"] and re.fullmatch(".*[fctw].*[fctw]", past["outcomes"])
    return [*result.get("change", {"kinds": ()})["kinds"], *["never-passed"] * bool(never)]


def having(results, **wanted):
    def values(result):
        outcomes = [word_for(result), *["red"] * (result["outcome"] in RED)]
        own = {key: [result.get(key)] for key in ("target", "group", "cause", "waiver")}
        return own | {"outcome": outcomes, "change": changes_of(result)}

    return [result for result in results if all(value in values(result)[key] for key, value in wanted.items())]


def count_tests(results):
    return len({(result["group"], result["entry"], result["test"]) for result in results})


def phrases(text):
    return sum((Counter({word: int(count)}) for count, word in PHRASE.findall(text)), Counter())


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def check_sentence(sentence, report):
    results = report["results"]
    ran, red = [result for result in results if word_for(result) not in IDLE], having(results, outcome="red")
    shown = [[count_tests(red), count_tests(ran)], [len(red), len(ran)]] if red else [[count_tests(ran)], [len(ran)]]
    expected = shown[0] + shown[1] * (count_tests(ran) != len(ran)) if ran else []
    if red:
        expected += [len(having(results, change="new-failure"))]
    elif report["status"] == "passed":
        expected += [len(having(results, outcome=outcome)) for outcome in ("flaky", "waived")]
    expected += [len(having(results, **{key: value})) for key, value in (("outcome", "reused"), ("change", "fixed"))]
    expected += [len(having(results, outcome="missing"))]
    assert numbers(re.sub(r"\d+ (other targets|targets|more)", "", sentence)) == [count for count in expected if count]
    assert ("no GPU was used" in sentence) == (report["status"] == "passed" and {r["target"] for r in ran} == {"cpu"})


def section_counts(report):
    results = report["results"]
    counts = {title: len(having(results, change=kind)) for title, kind in CHANGES.items()}
    counts |= {title: len(having(results, outcome=title.lower())) for title in ("Flaky", "Waived", "Missing")}
    counts["Failures"] = 0 if report["baseline"] else len(having(results, outcome="red"))
    return counts | {"No longer run": len(report.get("no_longer_run", ()))}


def check_summary(text, heading, report):
    """The terminal's, or Markdown."""
    grid, *rest = re.split(heading, text.replace("`", "").replace("*", ""), flags=re.MULTILINE)
    for group in report["groups"]:
        row = re.search(rf"^(\| )?{group} .*", grid, re.MULTILINE)[0]
        cells = [having(report["results"], group=group, target=target) for target in report["targets"]]
        assert len(PHRASE.findall(row)) == sum(len(set(map(word_for, cell))) for cell in cells)
        assert phrases(row) == Counter(word_for(result) for cell in cells for result in cell)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    for title, expected in section_counts(report).items():
        body = sections.get(title, "")
        labels = re.findall(r"^ {0,2}(\d+) (?:tests? \((\d+) results|\w)", body, re.MULTILINE)
        listed = len(re.findall(r"^ *-? ?t\d\.py", body, re.MULTILINE)) + sum(map(int, re.findall(r"(\d+) more", body)))
        assert listed == expected, body
        if title not in ("Fixed", "Much slower", "Much hungrier"):
            assert sum(int(results or tests) for tests, results in labels) == expected, body


def check_page(page, report):
    results = report["results"]
    both = len({count_tests(results), len(results)})
    idle = sum(word_for(result) in IDLE for result in results)
    parts = [len(results) - idle, idle] if 0 < idle < len(results) else []
    assert numbers(" ".join(page["totals"])) == ([count_tests(results), len(results)][:both] + parts) * bool(results)
    assert numbers(" ".join(page["tabs"])) == [n for n in (count_tests(results), len(report["audit"])) if n]
    for group, row in zip(report["groups"], page["grid"], strict=True):
        assert phrases(row) == Counter(map(word_for, having(results, group=group)))
    counts = section_counts(report)
    del counts["Missing"]  # the page has those by cell, as links
    assert {title: page["sections"].get(title, 0) for title in counts} == counts
    counts["Never passed on their target"] = len(having(results, change="never-passed"))
    assert page["figures"].items() <= counts.items() and bool(page["figures"]) == bool(report["baseline"])
    for (address, label), (status, rows, squares, badges) in zip(page["links"], page["tables"], strict=True):
        choice = {key: value for key, value in parse_qsl(address[1:]) if key != "view"}
        if "failure" in choice:  # report.json does not group them
            assert numbers(label) == [squares] == numbers(status)[-2:-1]
            continue
        found = having(results, **choice)
        assert (rows, squares, phrases(badges)) == (count_tests(found), len(found), Counter(map(word_for, found)))
        assert numbers(status) == [rows, count_tests(results), len(found), len(results)][: 2 * both], address
        if label and not (phrases(label) == phrases(badges) or numbers(label) == [len(found)]):
            pytest.fail(f"{label!r} leads to {status!r}")


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.slow)], ids=str)
def test_every_count_agrees(visit, tmp_path, seeds):
    browser_page = visit(verdict())
    for seed in seeds:
        print("seed", seed)
        judged = random_verdict(random.Random(seed), tmp_path)
        write_reports(judged, tmp_path)
        report, markdown = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.md").read_text()
        terminal = render_summary(judged, width=400, colour=False)
        browser_page.goto(f"{(tmp_path / 'report.html').as_uri()}?{seed}")
        page = browser_page.evaluate(READ_PAGE)

        results = report["results"]
        for cell in report["cells"]:
            own = having(results, target=cell["target"], group=cell["group"])
            assert cell["counts"] == Counter(result["outcome"] for result in own)
        assert page["sentence"] == terminal.splitlines()[-1] == markdown.splitlines()[0][3:].replace("`", "")
        assert is_ours(tmp_path / "report.md")  # which goes by that sentence
        check_sentence(page["sentence"], report)
        check_summary(terminal, r"^([A-Z][a-z ]+)$", report)
        check_summary(markdown, r"^### (.*)", report)
        check_page(page, report)
