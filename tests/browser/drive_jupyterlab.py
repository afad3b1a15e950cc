"""JupyterLab in headless Chromium: run each notebook that has a widget, at smoke, and move it.

It takes minutes, so it runs only when named. It needs the `lab` extra, playwright and Chromium:

    pytest tests/browser/drive_jupyterlab.py

It works in a copy of the notebooks and the manual. Screenshots go to runs/screenshots.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
SLOW = 300_000  # ms
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in ("notebooks", "docs"):
        shutil.copytree(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, clone):
    """As `make lab` starts it, but with settings of its own. Yields its address and its token."""
    home = tmp_path_factory.mktemp("jupyter")
    for name, values in SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    # A reader's own kernel of the same name must not win over the environment's.
    (decoy := home / "data" / "kernels" / "python3").mkdir(parents=True)
    spec = {"argv": ["false"], "display_name": "Another Python", "language": "python"}
    (decoy / "kernel.json").write_text(json.dumps(spec))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    variables = {
        **os.environ,
        "DYADLIB_OUT": str(clone / "runs"),
        "DYADLIB_PRESET": "smoke",
        "JUPYTER_PREFER_ENV_PATH": "1",
        "PYTHONSTARTUP": str(ROOT / "scripts" / "lab_startup.py"),
        "JUPYTER_TOKEN": token,
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", f"--port={port}", "--ServerApp.root_dir=."]
    command += ["--LabApp.default_url=/lab/tree/notebooks/00_start_here.ipynb"]
    command += ["--LabApp.extension_manager=readonly"]  # or it would ask PyPI for a list
    command += [f"--FileCheckpoints.checkpoint_dir={home / 'checkpoints'}"]
    with subprocess.Popen(command, cwd=clone, env=variables) as process:
        try:
            while not is_listening(port):
                assert process.poll() is None, "JupyterLab did not start"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}", token
        finally:
            process.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def page(server):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or name its program in CHROMIUM"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        page.goto("{}/?token={}".format(*server))
        yield page
        page.screenshot(path=ROOT / "runs" / "screenshots" / "last.png")


def notebook(page):
    """The one in front. Those behind it count as visible too."""
    tab = page.locator("#jp-main-dock-panel .lm-TabBar-tab.lm-mod-current", has_text=".ipynb")
    return page.locator(f"[id='{tab.get_attribute('data-id')}']")


def follow(page, name):
    """From the first notebook, by its link."""
    page.get_by_role("tab", name="00_start_here.ipynb").click()
    notebook(page).get_by_role("link", name=name).first.click()
    expect(page.get_by_role("tab", name=f"{name}.ipynb")).to_have_attribute("aria-selected", "true")


def retype(page, old, new):
    notebook(page).locator(".jp-CodeCell .cm-content", has_text=old).first.fill(new)


def start_all(page):
    notebook(page).locator(".jp-InputPrompt").first.click()
    expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu [data-command='runmenu:run-all']").click()


def run_all(page):
    start_all(page)
    running = notebook(page).locator(".jp-InputPrompt", has_text="*")
    running.first.wait_for(state="attached")
    expect(running).to_have_count(0, timeout=SLOW)
    complaints = notebook(page).locator("[data-mime-type='application/vnd.jupyter.stderr']")
    assert complaints.all_inner_texts() == []


def widget_of(page, name):
    follow(page, name)
    run_all(page)
    cell = notebook(page).locator(".jp-CodeCell", has=page.locator(".jupyter-widgets"))
    expect(cell.locator("img")).to_have_count(1)
    return cell, cell.locator("img").get_attribute("src")


def redrawn(page, cell, before, name):
    expect(cell.locator("img")).not_to_have_attribute("src", before)
    photograph(page, cell, name)


def photograph(page, part, name):
    part.evaluate("element => element.scrollIntoView({block: 'center'})")
    page.screenshot(path=ROOT / "runs" / "screenshots" / f"{name}.png")


def slide(cell, index, keys):
    for key in keys:
        cell.locator(".noUi-handle").nth(index).press(key)


def test_opening_the_first_notebook_leaves_nothing_to_save(page):
    expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
    page.wait_for_timeout(2000)  # the kernel's reply is written to the metadata after that
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0, timeout=1)


def test_it_opens_at_the_findings_and_runs_in_this_environment(page, clone):
    expect(notebook(page).get_by_role("heading", name="Start here")).to_be_visible()
    photograph(page, notebook(page).locator(".jp-Cell").first, "00_opened")
    started = time.time()
    run_all(page)
    photograph(page, notebook(page).locator(".jp-RenderedImage img").first, "00_findings")
    for suffix in ("png", "pdf"):
        figure = clone / "runs" / "figures" / f"start_here_recorded_findings.{suffix}"
        assert figure.stat().st_mtime > started


def test_the_pattern(page):
    cell, before = widget_of(page, "01_layer")
    cell.get_by_label("variant").select_option("DT")
    slide(cell, 0, ["ArrowRight"])
    expect(cell).to_contain_text("DT-4, 72 to 36: 1,296 weights")
    redrawn(page, cell, before, "01_pattern")


def test_a_widget_outlives_a_reload_and_draws_sixteen_blocks(page):
    """Of the last test's kernel. A reload loses unsaved outputs, so this saves them first."""
    page.keyboard.press("Control+s")
    expect(page.locator(".lm-TabBar-tab.lm-mod-current.jp-mod-dirty")).to_have_count(0)
    page.reload()
    cell = notebook(page).locator(".jp-CodeCell", has=page.locator(".jupyter-widgets"))
    before = cell.locator("img").get_attribute("src")
    slide(cell, 0, ["ArrowRight"] * 12)
    expect(cell).to_contain_text("DT-16, 72 to 36: 480 weights")
    redrawn(page, cell, before, "01_sixteen")


def test_the_speed_up(page):
    cell, before = widget_of(page, "03_profiling")
    for name, value in {"inputs": 512, "outputs": 1000, "tokens": 64}.items():
        cell.get_by_label(name).fill(str(value))
    cell.get_by_role("button", name="Time it").click()
    expect(cell).to_contain_text("512 to 1,000 features on 64 tokens")
    redrawn(page, cell, before, "03_speed_up")


def test_the_sentence_pair(page):
    cell, before = widget_of(page, "05_blimp")
    sentence = "The <b>dog</b> costs $1 or $2."
    cell.get_by_label("wrong").fill(sentence)
    cell.get_by_role("button", name="Score").click()
    expect(cell).to_contain_text(sentence)
    redrawn(page, cell, before, "05_pair")
    cell.get_by_label("wrong").fill(cell.get_by_label("right").input_value().upper())
    cell.get_by_label("wrong").press("Enter")
    expect(cell).to_contain_text("It is a tie for")


def test_the_circuit(page):
    cell, before = widget_of(page, "11_circuits")
    photograph(page, cell, "11_circuit_before")
    slide(cell, 0, ["ArrowLeft"])
    redrawn(page, cell, before, "11_circuit")
    expect(cell).to_contain_text(re.compile(r"kept, and (all|the strongest \d+) are drawn"))


def test_a_mistyped_parameter_gets_one_line(page):
    follow(page, "02_mnist")
    retype(page, "out = None", "preset, out = None, 5")
    start_all(page)
    complaint = notebook(page).locator("[data-mime-type='application/vnd.jupyter.stderr']")
    expect(complaint).to_have_text("out must name a folder, not 5")
    retype(page, "preset, out = None, 5", "preset, out = 'quik', None")
    start_all(page)
    # A warm kernel can fail before JupyterLab has sent the later cells, which then fail too.
    expect(complaint.first).to_have_text(re.compile(r"^unknown preset 'quik': [a-z, ]+\s*$"))


def test_a_link_leads_to_its_section_of_the_manual(page):
    follow(page, "09_compute_and_energy")
    notebook(page).get_by_role("link", name="a counter can be read").click()
    manual = page.locator(".jp-MarkdownViewer")
    expect(manual.get_by_role("heading", name="measured joules")).to_be_in_viewport()


@pytest.mark.parametrize("name", [path.name for path in sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_every_committed_table_fits_the_page(page, server, clone, name):
    shutil.copy(ROOT / "notebooks" / name, clone / "notebooks" / f"as_{name}")
    tab = page.context.browser.new_page(viewport={"width": 1200, "height": 1000})
    tab.goto(f"{server[0]}/doc/tree/notebooks/as_{name}?token={server[1]}")
    cells = json.loads((ROOT / "notebooks" / name).read_bytes())["cells"]
    expect(tab.locator(".jp-Notebook:visible .jp-Cell")).to_have_count(len(cells))
    tab.wait_for_timeout(1500)
    too_wide = "all => all.filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.innerText)"
    found = tab.locator(".jp-RenderedHTML:has(table)").evaluate_all(too_wide)
    tab.close()
    assert not [text[:80] for text in found]
