"""Drives JupyterLab in headless Chromium: runs the quickstart, watches the figure, stops, resumes and reloads.

Usage: python browser.py [FOLDER], where FOLDER gets screenshots in both themes.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
from kit import ENV, HERE, tmp, until
from playwright.sync_api import sync_playwright

from trainlib import Run

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FIGURE = ".jp-OutputArea-output img"


def write_notebook(folder):
    "The quickstart up to its train() call, then a cell that resumes. Steps are slowed, so that the button is in time."
    notebook = nbformat.read(HERE.parent / "guides" / "quickstart.ipynb", as_version=4)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    at = next(i for i, source in enumerate(code) if "= train(" in source)
    slow = "import time\nslow = model.register_forward_hook(lambda *_: time.sleep(0.1))"
    cells = ["\n".join([*code[:at], slow]), code[at], "slow.remove()\nrun = run.resume()", "run"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in cells]
    nbformat.write(notebook, folder / "quickstart.ipynb")


def start_lab(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token, home = secrets.token_hex(16), str(folder / ".jupyter")
    options = [
        f"--port={port}",
        "--ip=127.0.0.1",
        "--no-browser",
        "--expose-app-in-browser",
        f"--notebook-dir={folder}",
    ]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly", *["--allow-root"] * (os.geteuid() == 0)]
    env = {**ENV, "JUPYTER_TOKEN": token, "JUPYTER_CONFIG_DIR": home, "JUPYTER_RUNTIME_DIR": home}
    log = (folder / ".log").open("w")
    lab = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], env=env, stdout=log, stderr=log)
    until(lambda: lab.poll() is not None or "is running at" in (folder / ".log").read_text())
    return lab, f"http://127.0.0.1:{port}/lab/tree/quickstart.ipynb?token={token}"


def use(page, url, folder, shots):
    def command(name, arguments=None):
        page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments or {}])

    def cell(i):
        return page.locator(".jp-Notebook .jp-CodeCell").nth(i)

    def screenshot(name, i):
        if shots:
            cell(i).locator(".jp-Cell-outputWrapper").screenshot(path=shots / f"{name}.png")

    def wait(condition):
        until(lambda: page.wait_for_timeout(50) or condition())

    page.goto(url)
    page.get_by_text("| Idle").wait_for()
    cell(0).locator(".jp-InputPrompt").click()
    command("notebook:run-cell-and-select-next")
    wait(lambda: "1" in cell(0).locator(".jp-InputPrompt").inner_text())
    command("notebook:run-cell-and-select-next")

    # Each frame is checked for a figure that has lost its height, which a user would see as a jump.
    figure, pictures = cell(1).locator(FIGURE), set()
    figure.wait_for()
    cell(1).evaluate(
        """cell => { window.heights = new Set(); (function look() {
            const image = cell.querySelector('.jp-OutputArea-output img');
            window.heights.add(image ? Math.round(image.getBoundingClientRect().height) : 0);
            requestAnimationFrame(look) })() }"""
    )
    wait(lambda: pictures.add(figure.get_attribute("src")) or len(pictures) >= 4)
    screenshot("running", 1)
    assert len(heights := page.evaluate("[...window.heights]")) == 1, heights
    assert Run(folder / "out" / "digits").status == "running"

    page.locator('[data-command="notebook:interrupt-kernel"]').click()
    cell(1).get_by_text("Continue with run.resume()").wait_for()
    assert Run(folder / "out" / "digits").status == "stopped"
    screenshot("stopped", 1)
    command("notebook:run-cell-and-select-next")
    cell(2).get_by_text("finished after").wait_for()
    wait(lambda: "3" in cell(2).locator(".jp-InputPrompt").inner_text())
    command("notebook:run-cell")
    cell(3).locator(FIGURE).first.wait_for()
    final = cell(2).locator(FIGURE).get_attribute("src")

    command("docmanager:save")
    wait(lambda: (folder / "quickstart.ipynb").read_text().count("image/png") >= 4)
    page.wait_for_timeout(1000)
    page.reload()
    cell(2).locator(FIGURE).wait_for()
    assert [cell(i).locator(FIGURE).count() for i in (1, 2)] == [1, 1]
    assert cell(2).locator(FIGURE).get_attribute("src") == final and cell(2).locator("table").count() >= 1
    for theme in ("Light", "Dark") if shots else ():
        command("apputils:change-theme", {"theme": f"JupyterLab {theme}"})
        page.wait_for_timeout(4000)
        screenshot(f"finished-{theme.lower()}", 2)
        screenshot(f"report-{theme.lower()}", 3)


def main(shots=None):
    (folder := tmp()).mkdir()
    write_notebook(folder)
    lab, url = start_lab(folder)
    try:
        with sync_playwright() as playwright:
            chromium = shutil.which("chromium") or shutil.which("google-chrome")
            browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
            page = browser.new_page(viewport={"width": 1400, "height": 6000})
            page.set_default_timeout(180_000)
            use(page, url, folder, shots and Path(shots))
    finally:
        lab.terminate()
        lab.wait()
    print("JupyterLab: the figure updated in place, stopped, resumed and survived a reload.")


if __name__ == "__main__":
    main(*sys.argv[1:])
