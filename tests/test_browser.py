"""Drives pages in headless Chromium, and measures pictures as it lays them out."""

import re
import shutil

import pytest
from test_page import layered_plan
from test_pictures import HOSTILE, LARGE_MESH, MESH, matmul, mlp_sweep

import shardsim as ss
from shardsim.verify.survey import built_in_cases, survey
from shardsim.views.show import html_of, page_of, svg_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

CRAMPED = """svg => {
  const frame = svg.getBoundingClientRect(), found = [];
  const texts = [...svg.querySelectorAll("text")];
  const boxes = texts.map(text => [text.textContent, text.getBoundingClientRect()]);
  boxes.forEach(([name, a], index) => {
    if (a.left < frame.left || a.right > frame.right || a.top < frame.top || a.bottom > frame.bottom)
      found.push(`${name} is clipped`);
    for (const [other, b] of boxes.slice(0, index)) {
      const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
      const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
      if (across > 0.5 && down > 3) found.push(`${name} covers ${other}`);
    }
  });
  return found;
}"""
COLOURS_UNDER_NUMBERS = """texts => texts.map(text => {
  text.scrollIntoView({block: "center"});
  const {x, y, width, height} = text.getBoundingClientRect();
  const under = document.elementsFromPoint(x + width / 2, y + height / 2).find(e => e.tagName === "path");
  return [text.textContent, under?.getAttribute("fill")];
})"""


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, since each new one starts a process."""
    return browser.new_page(offline=True)


@pytest.fixture
def visit(tab, tmp_path):
    """Opens HTML from a file. A console message, a dialog or a request for anything else fails the test."""
    complaints = []

    def complain(problem):
        if not getattr(problem, "resource_type", None) or not problem.url.startswith(
            (tmp_path.as_uri(), "data:")
        ):
            complaints.append(problem)

    def opened(text, name="page.html", width=1400, scheme="light"):
        (path := tmp_path / name).write_text(text, encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(path.as_uri())
        return tab

    events = "console", "pageerror", "dialog", "request"
    for event in events:
        tab.on(event, complain)
    yield opened
    for event in events:
        tab.remove_listener(event, complain)
    assert not complaints


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return layered_plan(tmp_path_factory.mktemp("program"), gain=HOSTILE)


def shown(page, selector):
    return [" ".join(text.split()) for text in page.locator(f"{selector}:visible").all_inner_texts()]


def line_numbers(page):
    return shown(page, ".line > summary > span:first-child")


def test_search_finds_tensors_by_name_and_by_line(visit, plan):
    page = visit(page_of(plan))
    every_line, box = line_numbers(page), page.get_by_role("searchbox")

    box.fill("blocks/11/down")
    assert line_numbers(page) == ["5"]
    assert shown(page, ".tensors summary > code:first-child") == ["params/blocks/*/down", "blocks/*/down"]
    assert all("dot_general" in op for op in shown(page, "[data-op]")) and shown(page, "[data-op]")

    box.fill("net.py:4")
    assert line_numbers(page) == ["4"]
    assert set(shown(page, ".collectives .place")) == {"net.py:4"}

    for nothing in ("net.py:1", "(.*[\\"):
        box.fill(nothing)
        assert shown(page, "output") == ["0 found"]

    box.fill("")
    assert line_numbers(page) == every_line
    assert not shown(page, "[data-op]")
    page.locator(".collectives .place", has_text="net.py:5").first.click()
    assert (box.input_value(), line_numbers(page)) == ("net.py:5", ["5"])


def test_rows_fold_and_unfold(visit, plan):
    page = visit(page_of(plan))
    layers = page.locator(".tensors details", has_text="params/blocks/*/up")
    assert "params/blocks/7/up" not in layers.inner_text()
    layers.locator("summary").click()
    assert "params/blocks/7/up" in layers.inner_text()

    page.get_by_role("button", name="Unfold all").click()
    assert page.locator("svg:visible").count() == page.locator("svg").count() > 10
    page.get_by_role("button", name="Fold all", exact=True).click()
    assert page.locator("svg:visible").count() == 2  # memory and time


def test_checks_can_be_searched(visit):
    rows = survey(built_in_cases(ss.Mesh(MESH))[8:11])
    page = visit(page_of(rows))
    page.get_by_role("searchbox").fill("refused")
    assert 0 < len(shown(page, ".cases summary")) == sum(bool(row.refusal) for row in rows) < len(rows)


def test_two_cells_of_a_notebook_search_apart(visit, plan):
    page = visit(f"<meta charset=utf-8><div id=a>{html_of(plan)}</div><div id=b>{html_of(plan)}</div>")
    page.locator("#b input").fill("net.py:4")
    assert len(shown(page, "#a .line")) > len(shown(page, "#b .line")) == 1


def test_without_scripts_a_plan_still_unfolds(visit, plan):
    page = visit(re.sub(r"<script>.*</script>", "", page_of(plan), flags=re.DOTALL))
    assert not page.locator("input").is_visible()
    page.locator(".collectives summary > code").first.click()
    assert page.locator(".collectives svg").first.is_visible()


def test_one_picture_shows_whatever_a_notebook_strips(visit):
    fragment = "<meta charset=utf-8>" + html_of(matmul())
    trusted = visit(fragment)
    assert (trusted.locator("svg").is_visible(), trusted.locator("img").is_visible()) == (True, False)
    stripped = visit(
        re.sub(r"<style>.*?</style>|</?(svg|path|text)\b[^>]*>| hidden(?=>)", "", fragment, flags=re.DOTALL)
    )
    assert stripped.locator("img:visible").evaluate("image => image.naturalWidth") > 600
    assert not stripped.locator("body").inner_text().strip()


@pytest.mark.parametrize(("scheme", "is_ink_light"), [("light", False), ("dark", True)])
def test_ink_and_paper_follow_the_theme(visit, scheme, is_ink_light):
    def is_light(page, selector):
        fill = page.locator(selector).first.evaluate("part => getComputedStyle(part).fill")
        return int(re.search(r"\d+", fill)[0]) > 128

    file = visit(svg_of(matmul()), "step.svg", scheme=scheme)
    assert is_light(file, "text") == is_ink_light != is_light(file, "rect")
    assert is_light(visit(page_of(matmul()), scheme=scheme), "text") == is_ink_light


def test_labels_are_clear_and_a_device_keeps_its_colour(visit, plan):
    large = ss.infer("matmul", "4096/data,4096/fsdp", "4096/data,8191/model", mesh=LARGE_MESH, policy="xla")
    tensors = ["130/data,4096", "4096/data,2048/fsdp,2/model", "f32[]{max:fsdp}", "1000001/fsdp/data"]
    gallery = [matmul(), ss.check(matmul()), large, mlp_sweep(memory_limit="150MB"), plan.memory]
    gallery += [
        ss.Mesh({"a_rather_long_axis_name": 3, "b": 700}),
        *(ss.Tensor(x).on(LARGE_MESH) for x in tensors),
    ]
    page = visit(page_of(gallery))
    assert [problem for svg in page.locator("svg:visible").all() for problem in svg.evaluate(CRAMPED)] == []

    pairs = page.locator("text:not([fill=currentColor]):visible").evaluate_all(COLOURS_UNDER_NUMBERS)
    colours = dict(pairs)
    assert len(pairs) > 2 * len(colours) > 100
    assert all(colour and colour == colours[device] for device, colour in pairs)


def test_a_narrow_window_scrolls_rows_and_not_the_page(visit, plan):
    page = visit(page_of(plan), width=420)
    page.get_by_role("button", name="Unfold all").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
