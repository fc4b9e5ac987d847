"""report.html in real Chromium, and at night in Firefox too."""

from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from gpumatrix.events.types import TimeSpent
from gpumatrix.verdict.model import Finding, FindingKind, WarningKind
from support import verdicts
from support.baselines import hostile_with_baseline, nights
from support.project import Project
from support.verdicts import attempt, passes, result, verdict

STORED = Path(__file__).parent / "data/stored/1"
VIEWS = ("", "tests", "timeline", "audit", "environment")
# Playwright can neither choose a colour scheme nor turn scripts off in Firefox.
in_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """The run that data/stored/nights.py describes."""
    project = Project(tmp_path_factory.mktemp("night"))
    (project.root / "matrix.yaml").unlink()
    return project.merge(STORED / "run", "--baseline", STORED / "baseline.json")


def choice_in(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def rows(page):
    return sorted(text.rpartition("::")[2] for text in page.locator("table.tests tbody th .id").all_text_contents())


def go(page, view):
    page.evaluate("view => { location.hash = `view=${view}` }", view)
    expect(page.locator(".tabs [aria-current=page]")).to_contain_text(view.title() or "Overview")


def test_the_page_gives_the_loaded_cuda_and_not_the_drivers(visit, project):
    project.with_gpus("H100")
    project.matrix({"image": {"cuda": "13.0"}})
    project.write("tests/torch/__init__.py", "")
    project.write("tests/torch/version.py", "__version__ = '2.9.1'\ncuda = '12.8'")
    project.suite("import torch\ndef test_a(): stub_gpu.allocate(1)")
    page = visit(project.run())
    expect(page.locator(".grid thead th").first).to_contain_text("CUDA 12.8")
    go(page, "environment")
    expect(page.locator("tr", has_text="torch 2.9.1")).to_contain_text("12.8 (stated: 13.0)")


def test_the_page_has_the_warnings_and_the_command_that_is_advised(visit):
    faulted = result(
        "t.py::test_a", "failed", cause="cuda-fault", message="m", advice_command="gpumatrix run --env A=1"
    )
    kind = WarningKind(
        "UserWarning", "<b>slow</b>", "t.py:3", ("ada", "hopper"), (("ada", "dcp"),), 2, ("t.py::test_a",)
    )
    page = visit(verdict([faulted], advice={"cuda-fault": "Try this."}, warnings=(kind,)))
    expect(page.locator("section", has_text="Failures")).to_contain_text("gpumatrix run --env A=1")
    expect(page.locator("tr", has_text="<b>slow</b>")).to_contain_text("ada, hopper2 tests")


def test_the_first_screen_has_the_verdict_and_the_grid(visit, night):
    page = visit(night, viewport={"width": 1280, "height": 720})
    expect(page.locator("h1")).to_have_text(
        "Failed: 4 of 15 tests that ran on ada, hopper and blackwell failed (6 of 45 results, 5 new); 1 fixed; "
        "none ran on rtx."
    )
    expect(page.locator(".grid thead th").first).to_have_text("adaL4driver 590.44.01")
    expect(page.locator(".grid .status")).to_have_text(["failed"] * 3 + ["unavailable", "failed", "passed", "passed"])
    expect(page.locator(".grid")).to_be_in_viewport(ratio=1)
    expect(page.locator(".shifts")).to_contain_text("driver: 580.95.05 → 590.44.01")
    page.locator(".square.failed").last.click()
    expect(page.get_by_role("status")).to_have_text("6 of 17 tests, 6 of 51 results")
    assert choice_in(page) == {"view": "tests", "target": "ada", "group": "models"}


def test_failures_are_grouped_with_their_pattern_cause_and_advice(visit, night):
    page = visit(night)
    patterns = ["on every target that ran it: ada, hopper, blackwell", "only on ada (L4)", "only on blackwell (B200)"]
    expect(page.locator(".pattern")).to_have_text(patterns)
    memory = page.locator("details", has_text="cuda-oom")
    expect(memory.locator(".badge")).to_have_text("2 failed")
    expect(memory.locator(".advice")).to_contain_text("needs_gpu(memory=...)")
    closed = page.locator("details:not([open]) summary")
    expect(closed).to_contain_text("has never passed on blackwell", use_inner_text=True)
    expect(closed).to_contain_text("test_gemm", use_inner_text=True)


def test_five_hundred_failures_with_one_root_are_one_entry(visit):
    page = visit(verdicts.many_failures())
    expect(page.locator("details.entry")).to_have_count(20)
    expect(page.locator("details.entry .badge").first).to_have_text("500 failed")
    page.get_by_text("All 500 in the table").click()
    expect(page.get_by_role("status")).to_have_text("500 of 2,200 tests with this failure")
    first_page = rows(page)
    page.get_by_text("Next").click()
    expect(page.locator(".pager")).to_contain_text("Page 2 of 5")
    assert len({*first_page, *rows(page)}) == 200


@pytest.mark.parametrize(
    ("label", "value", "names"),
    [
        ("Outcome", "flaky", ["test_download"]),
        ("Outcome", "red", ["test_gemm", "test_generate[16]", "test_generate[32]", "test_rope"]),
        ("Cause", "cuda-oom", ["test_generate[16]", "test_generate[32]"]),  # and not [8], which passed alone
        ("Change", "never-passed", ["test_gemm", "test_sparse"]),
    ],
)
def test_a_filter_narrows_the_table_and_survives_a_reload(visit, night, label, value, names):
    page = visit(night, "view=tests")
    page.get_by_label(label, exact=True).select_option(value)
    assert (rows(page), choice_in(page)) == (names, {"view": "tests", label.lower(): value})
    page.reload()
    assert rows(page) == names
    expect(page.get_by_label(label, exact=True)).to_have_value(value)


def test_filters_and_search_combine(visit, night):
    page = visit(night, "view=tests")
    page.get_by_label("Differs between targets").check()
    page.get_by_label("Group").select_option("kernels")
    assert rows(page) == ["test_gemm", "test_sparse"]
    page.get_by_role("searchbox").fill("wrong-arch")
    assert rows(page) == ["test_gemm"]
    page.get_by_role("searchbox").fill("KERNEL image")
    assert rows(page) == ["test_gemm"]
    assert choice_in(page) == {"view": "tests", "differs": "1", "group": "kernels", "q": "KERNEL image"}
    page.get_by_label("Target", exact=True).select_option("ada")
    expect(page.get_by_text("No test matches.")).to_be_visible()
    page.get_by_text("Clear filters").click()
    expect(page.get_by_role("status")).to_have_text("17 tests, 51 results")


def test_a_test_opens_to_all_that_is_known_of_it(visit, night):
    page = visit(night, "view=tests&q=rope", permissions=["clipboard-read", "clipboard-write"])
    page.locator("table.tests td a").nth(1).click()
    dialog = page.get_by_role("dialog")
    for fact in ("E       assert 0.031 < 0.01", "largest error at position 4095", "H100 80GB HBM3", "of 79.6 GiB"):
        expect(dialog).to_contain_text(fact)
    expect(dialog.get_by_role("img", name="Oldest first: passed, failed")).to_be_visible()
    assert "assert 0.031" in (night.out / dialog.get_by_text("Full log").get_attribute("href")).read_text()
    assert (night.out / dialog.get_by_role("link", name="errors.csv").get_attribute("href")).read_text() == "4095,0.031"
    dialog.get_by_role("button", name="Copy").first.click()
    expect(dialog.get_by_role("button", name="Copied")).to_be_visible()
    (failure,) = (r for r in night.report["results"] if (r["target"], r["test"][-4:]) == ("hopper", "rope"))
    assert page.evaluate("navigator.clipboard.readText()") == failure["repro"]
    page.reload()
    expect(dialog.locator("[aria-current=true]")).to_contain_text("hopper")


def test_the_keyboard_alone_finds_opens_and_closes_a_test(visit, night):
    page = visit(night)
    page.keyboard.press("/")
    page.keyboard.type("download")
    link = page.locator("table.tests th a")
    for _ in range(12):
        if not link.evaluate("link => link === document.activeElement"):
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").locator(".entry .badge")).to_have_text(["failed", "passed"])
    page.keyboard.press("Escape")
    expect(link).to_be_focused()
    page.wait_for_url(lambda address: "test=" not in address)
    assert choice_in(page) == {"view": "tests", "q": "download"}


def test_one_press_of_back_undoes_one_step(visit):
    page = visit(verdicts.many_failures(100, targets=3))
    dialog, cards = page.get_by_role("dialog"), page.locator("details.entry")
    look = "[scrollY, [...document.querySelectorAll('main details')].map(each => each.open)]"

    def back(**choice):
        page.evaluate("new Promise(done => { addEventListener('popstate', done); history.back() })")
        assert choice_in(page) == choice

    page.get_by_role("button", name="Show more").click()
    cards.nth(30).locator("summary").click()
    for close in (dialog.get_by_role("button", name="Close").dblclick, lambda: page.keyboard.press("Escape")):
        cards.nth(30).locator(".mentions a").click()
        close()
        page.wait_for_function("() => !location.hash.includes('test=')")
    left = page.evaluate(look)
    assert left[0] > 1000 and left[1][30]
    page.keyboard.press("/")
    page.keyboard.type("big[1")
    page.get_by_label("Group").select_option("dcp")
    page.get_by_role("link", name="Timeline").click()
    page.get_by_role("link", name="Tests").click()
    filters = {"q": "big[1", "group": "dcp"}
    expect(page.get_by_role("status")).to_have_text("3 of 1,300 tests")
    page.locator("table.tests th a").first.click()
    page.reload()
    expect(dialog).to_be_visible()
    back(view="tests", **filters)
    expect(dialog).to_be_hidden()
    back(view="timeline", **filters)
    back(view="tests", **filters)
    back(view="tests", q="big[1")
    expect(page.get_by_label("Group")).to_have_value("")
    back(view="tests")
    expect(page.get_by_role("searchbox")).to_have_value("")
    back()
    assert page.evaluate(look) == left


def test_the_panel_adds_no_step_and_outlasts_a_drag_and_the_theme_a_reload(visit, night):
    page = visit(night, "view=tests&order=memory")
    dialog, steps = page.get_by_role("dialog"), page.evaluate("history.length")
    expect(page.locator("table.tests tbody tr").first).to_contain_text("29.9 GiB")
    alone = page.locator("tr", has_text="test_generate[8]")
    expect(alone).to_contain_text("ran out of memory beside other tests, and then passed")
    expect(alone).to_contain_text("peak GPU memory was 4.5 GiB in the baseline, now 19.1 GiB")
    alone.locator("th a").click()
    expect(page.locator("tr:has-text('test_generate[8]') .bad, dialog .bad")).to_have_count(0)
    for target in ("hopper", "blackwell"):
        dialog.get_by_role("link", name=target).click()
    dialog.locator(".command code").hover()
    page.mouse.down()
    page.mouse.move(20, 300)
    page.mouse.up()
    assert (choice_in(page)["on"], page.evaluate("history.length")) == ("blackwell", steps + 1)
    page.mouse.click(20, 300)
    expect(dialog).to_be_hidden()
    page.get_by_role("button", name="Dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 23)")


def test_what_is_said_of_one_target_is_not_said_of_another(visit, tmp_path):
    def far(target, error):
        message = f"AssertionError: Tensor-likes are not close!\n\nGreatest absolute difference: {error}"
        return result("k.py::test_norm", "failed", target=target, message=message, traceback="k.py:3: Error")

    def both():
        old = result("k.py::test_moe", "failed", target="ada", message="OldError")
        return [old, result("fp8.py::test_a[1]"), result("k.py::test_ok"), result("k.py::test_ok", target="ada")]

    first = verdict([*both(), result("k.py::test_moe"), result("fp8.py::test_a[1]", target="ada")])
    unimported = result("fp8.py", "failed", target="ada", cause="collection", message="ImportError")
    new = [far("ada", 0.011), far("hopper", 97.5), result("k.py::test_moe", "failed", message="NewError"), unimported]
    absent = [verdicts.cell("rtx", "dcp", "unavailable", "no such GPU")]
    audit = (Finding(FindingKind.OTHER_CUDA, None, "correct `cuda`, or this ` one", "ada", "dcp"),)
    page = visit(nights(tmp_path, first, verdict([*both(), *new], absent, audit=audit)), viewport=PHONE)
    numbers = ["ada Greatest absolute difference: 0.011", "hopper Greatest absolute difference: 97.5"]
    expect(page.locator("summary", has_text="test_norm").locator(".headline")).to_contain_text(numbers)
    expect(page.locator("summary", has_text="fp8.py").locator(".pattern")).to_have_text("only on ada (L4)")
    expect(page.locator("#absences")).to_contain_text("its file cannot be imported")
    markdown = (tmp_path / "report.md").read_text()
    assert "For example, on ada:" in markdown and "(`hopper/dcp`, `Greatest absolute difference: 97.5;" in markdown
    go(page, "tests")
    page.get_by_label("Differs between targets").check()
    assert rows(page) == ["fp8.py", "test_a[1]", "test_moe"]
    squares = page.locator("tr:has-text('fp8.py') td")
    shown = ["failed", "imported", "unavailable", "import failed", "passed", "unavailable"]
    expect(squares.filter(visible=True)).to_contain_text(shown)
    remarks = page.locator("tr", has_text="test_moe").locator(".about")
    expect(remarks).to_have_text(["hoppernew failureNewError", "adastill failingnever passedOldError"])
    go(page, "audit")
    expect(page.locator("td", has_text="correct")).to_have_text("correct cuda, or this ` one")


def test_page_and_summary_say_where_the_time_went_and_give_each_advice_once(visit, tmp_path):
    def cell(target, tests, advice=None):
        spent = TimeSpent(image=30, tests=tests, workers=1, cores=16, cores_busy=1, gpu_busy=0.04, advice=advice)
        return verdicts.cell(target, "kernels", "passed", seconds=tests, time_spent=spent)

    cells = [cell("ada", 60, "Set `workers`."), cell("hopper", 90, "Set `workers`."), cell("cpu", 5)]
    page = visit(verdict(passes(1, target="cpu"), cells), "view=timeline")
    shown = page.locator("section", has_text="Where the time went")
    words = "image 30s, tests 1m30s (1.0 of 16 cores busy, GPU 4% busy)"
    expect(shown.locator(".id")).to_have_text(["hopper/kernels", "ada/kernels", "cpu/kernels"])
    expect(shown.locator("li").first).to_contain_text(f"{words}Set workers.")
    summary = (tmp_path / "report.md").read_text().partition("Where the time went")[2]
    assert (words in summary, summary.count("Advice"), "ada" in summary) == (True, 1, False), summary


def test_the_timeline_has_a_track_for_each_gpu(visit, night):
    page = visit(night, "view=timeline")
    expect(page.locator(".track h3")).to_have_text(["L4", "H100 80GB HBM3", "B200"])
    expect(page.locator("section", has_text="smallest card")).to_contain_text("19.1 GiB, 85% of L4")
    expect(page.locator("section", has_text="Hungriest").locator("li").first).to_contain_text("29.9 GiB")
    said = set()
    for track in (0, 2):  # the shortest, and a longer one
        page.locator("canvas").nth(track).hover(position={"x": 560, "y": 10})
        said.add(page.locator(".readout").nth(track).inner_text().split("s ", 1)[1])
    assert said == {"between kernels and models"}
    page.locator("canvas").first.focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("ada/")


def test_a_bar_lies_where_its_test_ran_and_can_be_zoomed_into(visit):
    def ran(name, start, seconds):
        tried = attempt("passed", started=start, duration=seconds, gpus=("GPU-1111",))
        return result(name, attempts=(tried,), duration=seconds, gpus=tried.gpus)

    short = attempt("passed", started=500, duration=10, gpus=("GPU-2222",))
    other = result("other", target="ada", attempts=(short,), duration=10, gpus=short.gpus)
    page = visit(verdict([ran("first", 0, 10), ran("second", 10, 80), ran("third", 90, 10), other]), "view=timeline")

    def point_at(share, track=0):
        box = page.locator("canvas").nth(track).bounding_box()
        page.mouse.move(box["x"] + share * box["width"], box["y"] + 10)
        return page.locator(".readout").nth(track).inner_text()

    assert [point_at(share, track=1) for share in (0.05, 0.3)] == ["other · passed · 10s", ""]
    assert [point_at(share) for share in (0.05, 0.3, 0.95)] == [
        "first · passed · 10s",
        "second · passed · 1m20s",
        "third · passed · 10s",
    ]
    point_at(0.01)
    page.mouse.down()
    point_at(0.15)
    page.mouse.up()
    assert point_at(0.3).startswith("first") and point_at(0.3, track=1).startswith("other")
    page.get_by_role("link", name="Audit").click()
    page.go_back()
    expect(page.locator("canvas[width]")).to_have_count(2)
    assert point_at(0.3).startswith("first")


def test_the_audit_and_the_waivers(visit, night):
    page = visit(night, "view=audit")
    expect(page.locator("section", has_text="never-ran")).to_contain_text("test_fp4")
    waiver = ["*::test_sparse", "the sparse kernel needs capability 9.0", "ada", "no end", "1 failure"]
    expect(page.locator("section", has_text="Waivers").locator("td")).to_have_text(waiver)


@in_chromium
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_only_what_passed_looks_green(visit, scheme):
    cells = [verdicts.cell("ada", status, status, "why") for status in ("incomplete", "unavailable", "deselected")]
    page = visit(verdict(passes(1), cells), color_scheme=scheme)
    read = "marks => marks.map(m => [m.textContent, getComputedStyle(m).color, m.querySelector('path').outerHTML])"
    marks = page.locator(".grid .status").evaluate_all(read)
    channels = {word: [int(part) for part in colour[4:-1].split(",")] for word, colour, _ in marks}
    assert [word for word, (red, green, blue) in channels.items() if green > max(red, blue)] == ["passed"]
    assert len({shape for _, _, shape in marks}) == 4
    assert (sum(channels["passed"]) > 300) == (scheme == "dark")


@pytest.mark.parametrize("make", [verdict, verdicts.green, verdicts.incomplete, verdicts.many_failures, None])
def test_every_view_fits_a_phone(visit, night, make):
    page = visit(make() if make else night, viewport=PHONE)
    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.className)"
    for view in VIEWS:
        go(page, view)
        assert page.locator("html, .scroll, .tabs").evaluate_all(too_wide) == [], view


def test_users_text_stays_text(visit, tmp_path):
    text = "</script><!--<script>console.log(1)</script><img src=x onerror=console.log(2)>$&" + verdicts.HOSTILE
    page = visit(hostile_with_baseline(text, tmp_path))
    for view in (*VIEWS, "tests"):
        go(page, view)
        assert page.locator("img, b").count() == 0
        assert ("<img src=x" in page.locator("main").inner_text()) or view == "timeline"
    page.locator("table.tests th a").first.click()
    shown = page.get_by_role("dialog").text_content()
    assert "</script><!--<script>" in shown and "\\u202e" in shown and "\x1b" not in shown
    assert page.get_by_text("Full log").get_attribute("href").startswith("./")


def test_a_runs_own_page_gives_a_command_that_repeats_an_awkward_test(visit, project):
    project.suite("""
        @pytest.mark.parametrize("word", ["fine", "it's </script> $& a+b&c=%41"])
        def test_word(word): assert word == "fine"
    """)
    page = visit(project.run())
    page.locator(".mentions a").click()
    again = project.paste(page.get_by_role("dialog").locator(".command code").text_content())
    assert again.outcomes == {"test_word[it's </script> $& a+b&c=%41]": "failed"}


def test_an_address_that_makes_no_sense_still_gives_a_page(visit):
    page = visit(verdicts.green(), "view=tests&page=99&order=constructor&test=gone&%zz")
    expect(page.get_by_role("dialog")).to_contain_text("This report has no such test.")
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_role("status")).to_have_text("143 tests, 203 results")
    page.evaluate("location.hash = 'view=tests&cause=gone&test=tests/test_ok.py::test_ok[1]&on=ada'")
    expect(page.get_by_role("dialog")).to_contain_text("no result of it on ada. Here is the one on hopper.")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Cause", exact=True)).to_have_value("gone")


@in_chromium
def test_without_scripts_it_shows_the_summary(visit):
    page = visit(verdicts.red(), java_script_enabled=False)
    assert "Failed: 3 of 65 tests on ada and hopper failed." in page.locator("body").inner_text()


def test_thousands_of_tracebacks_do_not_swell_the_page(visit, tmp_path):
    many = [result(f"t{n}", "failed", message="alike", traceback=f"{n} " + "x" * 8000) for n in range(4000)]
    page = visit(verdict([*many, result("odd", "failed", message="other", traceback="its own")]), "test=odd")
    expect(page.get_by_role("dialog")).to_contain_text("its own")
    assert (tmp_path / "report.html").stat().st_size < 12_000_000
