"""The report, as a file and in a browser."""

import os
from types import SimpleNamespace

import pandas as pd
import pytest
from matplotlib import rc_context
from selenium import webdriver
from selenium.webdriver.common.by import By

from popstrat_dask.report import style
from popstrat_dask.report.page import Caution, Code, Facts, Plot, Section, Table, write_report
from popstrat_dask.report.sections import scan_blocks, simulation_blocks, structure_blocks

MARKUP = '"><img src=x onerror="document.title=1"><script>alert(1)</script>'


def create_blank_figure():
    return style.create_figure(size=(1, 1))[0]


def write_minimal_report(output_directory, blocks):
    return write_report(output_directory, title="t", conclusion=blocks, sections=[], results={})


@pytest.fixture(scope="module")
def chromium_driver(program, tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless", "no-first-run", f"user-data-dir={tmp_path_factory.mktemp('browser')}"]
    flags += [f"disable-{name}" for name in ("gpu", "quic", "sync", "component-update")]
    flags.append("disable-background-networking")
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def report_path(get_result, tmp_path_factory):
    """A report with markup in every user-supplied field, moved away from its figure files."""
    pcs, hits, rates = map(get_result, ("pca", "regions", "simulation"))
    markup_blocks = [
        Table(pd.DataFrame({MARKUP: [MARKUP]}), MARKUP),
        Plot(MARKUP, create_blank_figure(), MARKUP),
    ]
    markup_blocks += [Facts({MARKUP: MARKUP}), Caution(MARKUP), Code(MARKUP)]
    markup_result = SimpleNamespace(
        attrs={"account": {f"dropped {MARKUP}": 1}, "settings": {MARKUP: 2}}
    )
    path = write_report(
        tmp_path_factory.mktemp("report"),
        title=MARKUP,
        conclusion=["The headline.", MARKUP],
        sections=[
            Section("Structure", structure_blocks(pcs)),
            Section("Calibration", simulation_blocks(rates, "power")),
            Section("Hits", scan_blocks(hits, "hits")),
            Section(MARKUP, markup_blocks),
        ],
        results={"PCs": pcs, "Tests": hits, MARKUP: markup_result},
    )
    return path.rename(tmp_path_factory.mktemp("mailed") / "report.html")


def test_page_is_self_contained_and_escaped_in_browser(chromium_driver, report_path):
    chromium_driver.get(report_path.as_uri())
    assert chromium_driver.title == MARKUP
    headings = [
        h.get_attribute("textContent") for h in chromium_driver.find_elements(By.TAG_NAME, "h2")
    ]
    assert headings == [
        *("Conclusion", "Structure", "Calibration", "Hits"),
        *(MARKUP, "What was dropped", "Methods"),
    ]
    assert not chromium_driver.find_elements(By.CSS_SELECTOR, "script, link, [onerror]")
    assert "<script>alert(1)</script>" in chromium_driver.find_element(By.ID, "section-3").text
    widths = chromium_driver.execute_script("return [...document.images].map(i => i.naturalWidth)")
    assert len(widths) == 5
    assert min(widths) >= 300
    assert chromium_driver.execute_script("return performance.getEntriesByType('resource')") == []
    # A blocked request would be in the log, beside what the browser's own start page says.
    log = [entry["message"] for entry in chromium_driver.get_log("browser")]
    assert [message for message in log if not message.startswith("chrome://")] == []
    for link in chromium_driver.find_elements(By.TAG_NAME, "a"):
        assert chromium_driver.find_elements(By.CSS_SELECTOR, link.get_dom_attribute("href"))


@pytest.mark.parametrize("width", [500, 1400])
def test_run_summary_expands_without_overflow_in_browser(chromium_driver, report_path, width):
    chromium_driver.set_window_size(width, 900)
    chromium_driver.get(report_path.as_uri())
    account = chromium_driver.find_element(By.ID, "account")
    assert "variants dropped: pruned for LD" in account.text
    assert "samples in the store" not in account.text
    account.find_element(By.TAG_NAME, "summary").click()
    assert "samples in the store 120" in account.text
    root = "document.documentElement"
    assert chromium_driver.execute_script(f"return {root}.scrollWidth <= {root}.clientWidth")


def test_figure_files_are_distinct_and_inside_output_directory(tmp_path):
    names = ["../up", "A b", "a/b", "", "a_b_3"]
    write_minimal_report(
        tmp_path / "out", [Plot(name, create_blank_figure(), "") for name in names]
    )
    files = list(tmp_path.rglob("*.p*"))
    assert {path.parent for path in files} == {tmp_path / "out" / "figures"}
    signatures = sorted(path.read_bytes()[:4] for path in files)
    assert signatures == [b"%PDF"] * len(names) + [b"\x89PNG"] * len(names)


def test_failure_preserves_previous_report(tmp_path):
    write_minimal_report(tmp_path, [Plot("first", create_blank_figure(), "")])
    expected = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    broken = create_blank_figure()
    broken.suptitle(r"$\broken{$")
    with pytest.raises(ValueError, match="broken"):
        write_minimal_report(
            tmp_path, [Plot("first", style.create_figure()[0], ""), Plot("second", broken, "")]
        )
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == expected


def test_layout_engine_survives_user_rc_params(get_result, tmp_path):
    figure = get_result("ld_matrix").popstrat.plot()  # with a colour bar, which few layouts allow
    engine = figure.get_layout_engine()
    with rc_context({"figure.autolayout": True}):
        write_minimal_report(tmp_path, [Plot("ld", figure, "")])
    assert figure.get_layout_engine() is engine


def test_truncated_table_reports_row_count(tmp_path):
    text = write_minimal_report(
        tmp_path, [Table(pd.DataFrame({"n": range(5000)}), rows=3)]
    ).read_text()
    assert "The first 3 of 5,000 rows." in text
    assert text.count('<td class="number">') == 3
