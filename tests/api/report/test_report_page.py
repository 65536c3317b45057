"""The report in Chromium."""

import os
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import metaschedule as ms
from support.stored import HOST, add, doubling, final, trial

FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip
MARKUP = (
    '</script></title></pre></svg><img src=x onerror="window.ran=1"><script>window.ran=1</script>'
)
NAMES = {  # and how each must read
    MARKUP: MARKUP,
    "$\\frac{x$ {{ 7 * 7 }} &amp; ]]> <!-- '": "$\\frac{x$ {{ 7 * 7 }} &amp; ]]> <!-- '",
    "a\0b\x1b[2J\n\u202ec\uffff": r"a\x00b\x1b[2J\n\u202ec\uffff",
    "卷积层 🙂": "卷积层 🙂",
    "W" * 1000: "W" * 1000,
}
SMALL, LARGE = ms.workload("matmul(m=50, n=50, k=50)"), ms.workload("matmul(m=100, n=100, k=100)")
GPU = ms.target("cuda:sm_90")
NOMINAL_FLOPS = 2 * HOST.lanes("float32") * HOST.vector_pipes * HOST.hertz


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    store = ms.Database(tmp_path_factory.mktemp("report") / "<b>.db")
    x = ms.placeholder((500,), name="X")
    copy = ms.Workload([x], [ms.compute((500,), lambda i: x[i], name="Y")], "copy")
    store.save_tasks("net", [(LARGE, 1), (copy, 5), (SMALL, 6), (doubling("broken"), 1)])
    history = add(store, LARGE, [90e-6, 35e-6, "timeout", 36e-6])
    final(store, history, {history[1]: 42e-6, history[3]: 40e-6})
    add(store, SMALL, [12e-6, 8e-6])
    add(store, copy, [2.4e-6])
    store.add(*(trial(doubling("broken"), "crash", detail=f"{MARKUP} {n}") for n in (1, 2)))
    named = [doubling(name, size, name[:200]) for size, name in enumerate(NAMES, 30)]
    store.save_tasks(MARKUP, [(each, 1) for each in named])
    for n, each in enumerate(named):
        add(store, each, [1e-6 / (n + 1)])
    candidate = ms.Space(LARGE, GPU).sample(np.random.default_rng(0))
    elsewhere = ms.Database(store.path, replace(GPU, device=MARKUP))
    elsewhere.add(ms.Record.of(candidate, ms.Measurement("ok", 4e-6)))
    with mock.patch("metaschedule.report.roof.core_flops", lambda _: NOMINAL_FLOPS):
        return ms.write_report(store.path, store.path.with_name("report.html"))


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)("chromium is missing")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser, report):
    """Whatever a test does with it, it asks for nothing and reports no error. The page's own
    policy is bypassed, or it would hide a name that had become markup."""
    with browser.new_context(bypass_csp=True, offline=True) as context:
        page, requests, messages = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", messages.append)
        page.goto(report.as_uri())
        yield page
        assert (requests, messages) == ([report.as_uri()], [])


def rows(page, group):
    cells = "rows => rows.map(row => [...row.querySelectorAll('bdi, td')].map(e => e.innerText))"
    return page.locator(f"{group} tbody tr").evaluate_all(cells)


def test_the_figures_are_the_databases_and_targets_stay_apart(page):
    def roof(workload, seconds):
        return f"{HOST.roofline_seconds(workload) / seconds:.1%}"

    cpu = rows(page, "#target1-group1")
    assert cpu[:2] == [
        [SMALL.name, "6", "8.00 µs", "48.0%", "31.2", "8.33", roof(SMALL, 8e-6), "2"],
        [LARGE.name, "1", "40.0 µs", "40.0%", "50.0", "16.7", roof(LARGE, 40e-6), "4"],
    ]
    assert cpu[2][:6] == ["copy", "5", "2.40 µs", "12.0%", "0", "0"]
    assert cpu[3][:3] == ["broken", "1", "no kernel"]
    tiles = page.locator("#target1-group1 .tiles dt + dd").all_inner_texts()
    assert tiles == ["100 µs", "35.0", "4", "9"]
    expect(page.locator("#target1-group1 .warning")).to_contain_text("1 of 4 tasks has no working")
    expect(page.locator("#target1-group1 .roofline")).to_contain_text("no arithmetic: 1 task")
    assert [row[2] for row in rows(page, "#target2-group1")] == ["4.00 µs", *["no kernel"] * 3]
    causes = page.locator("#target1-failures .cause")
    expect(causes).to_contain_text(["crash 2 trials (14.3%)", "timeout 1 trial (7.1%)"])
    expect(page.locator("#target2-failures")).to_contain_text("No trial failed")
    expect(page.locator("#target1-predictions svg use ~ use")).to_have_count(10)  # after the first
    nest = page.locator("#target1-2 > pre").text_content()
    assert nest.rstrip() == str(trial(LARGE, 1.0, factor=5).schedule)


def test_a_point_on_the_roofline_is_where_its_axes_say(page):
    chart = page.locator("#target1-group1 .roofline svg")
    labels = chart.locator("text").evaluate_all(
        "all => all.map(e => [e.textContent, e.style.textAnchor, e.getBoundingClientRect()])"
    )
    ticks = [
        (float(text.replace(",", "")), box)
        for text, at, box in labels
        if at == "end" and text[0].isdigit()
    ]
    heights = [box["y"] + box["height"] / 2 for _, box in ticks]
    line = np.polyfit(heights, np.log([value for value, _ in ticks]), 1)
    for number, gflops in ((1, 31.25), (2, 50)):
        box = chart.locator(f"a[href='#target1-{number}']").bounding_box()
        read = np.exp(np.polyval(line, box["y"] + box["height"] / 2))
        assert read == pytest.approx(gflops, rel=0.1)


def test_names_stay_text(page):
    assert page.evaluate("[window.ran, document.querySelectorAll('img, script').length]") == [
        None,
        0,
    ]
    assert page.title() == "Tuning report: <b>.db"
    assert page.locator("#target1-group2 h3").inner_text().strip() == MARKUP
    assert MARKUP in page.locator("#target2 h2").inner_text()
    assert page.locator("#target1-failures code").first.inner_text() == f"{MARKUP} 1"
    tooltips = page.locator("#target1-group2 svg title").all_text_contents()
    for number, shown in enumerate(NAMES.values(), 5):
        assert page.locator(f"#target1-{number} .facts dd").first.text_content() == shown
        assert any(each.startswith(f"{number}. {shown[:200]}") for each in tooltips)
    assert f"{MARKUP}[" in page.locator("#target1-5 > pre").text_content()


def test_it_works_by_keyboard_and_every_figure_and_link_is_sound(page):
    link, nest = page.locator("#target1-group1 tbody a").nth(1), page.locator("#target1-2 > pre")
    expect(nest).to_be_hidden()
    link.press("Enter")
    expect(nest).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(nest).to_be_focused()
    labels = page.locator("svg").evaluate_all("all => all.map(e => [e.role, e.ariaLabel])")
    assert len(labels) == 17 and all(role == "img" and text for role, text in labels)
    ids = page.locator("[id]").evaluate_all("all => all.map(e => '#' + e.id)")
    links = page.locator("a, use").evaluate_all("all => all.map(e => e.getAttribute('href'))")
    assert len(ids) == len(set(ids)) and set(links) <= set(ids)


def test_it_fits_a_narrow_screen(page):
    page.locator("details").evaluate_all("all => all.forEach(e => e.open = true)")
    for width in (320, 880):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
