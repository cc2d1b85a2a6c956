"""Drives JupyterLab in headless Chromium: runs the quickstart, watches the figure, stops, resumes and reloads.
Then, in a window of 800 px: a sweep that is reloaded and stopped, a mistake, the help, a background run that stays live
through other cells, a stopped watch and a reload, one that fails, and `compare`.

Usage: python browser.py [FOLDER], where FOLDER gets screenshots in both themes.
"""

import ast
import inspect
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
from kit import ENV, HERE, tmp, until
from playwright.sync_api import sync_playwright

from trainlib import Run, train

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FIGURE = ".jp-OutputArea-output img"
RESUME = "resume='out/digits/run-001'"

SWEEP = """from trainlib import compare
model.register_forward_hook(lambda *_: time.sleep(0.1))
options = dict(metrics={"acc": accuracy})
for lr in (1e-3, 1e-2):
    train("out/sweep", model, train_set, val_set, lr=lr, epochs=50, run_valid_every_iters=320, **options)"""
BACKGROUND = """import os
open("hold", "w").close()
(held := Net()).register_forward_hook(lambda *_: time.sleep(os.path.exists("hold") * 0.5))
other = train("out/other", held, train_set, val_set, lr=0.01, epochs=8, background=True, **options)"""
NARROW = {
    "sweep": SWEEP,
    "queued": 'open("went-on", "w").close()',
    "mistake": 'wrong = Net()\nwrong.head[3] = nn.Linear(100, 10)\ntrain("out/wrong", wrong, train_set, val_set)',
    "help": "train?",
    "background": BACKGROUND,
    "meanwhile": 'print("The kernel is", "free")',
    "watch": "other.watch()",
    "shown": "other",
    "failing": 'train("failing", Net(), train_set, loss_fn=lambda *_: 1 / 0, background=True)',
    "compare": 'os.remove("hold")\nother.wait()\ncompare("out")',
    "again": '_ = train("out/digits", Net(), train_set, val_set, lr=3e-3, resume=True, **options)',
}


def write_notebook(folder):
    "The quickstart up to its train() call, then a cell that goes on. Steps are slowed, so that the button is in time."
    notebook = nbformat.read(HERE.parent / "guides" / "quickstart.ipynb", as_version=4)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    at = next(i for i, source in enumerate(code) if "= train(" in source)
    slow = "import time\nslow = model.register_forward_hook(lambda *_: time.sleep(0.1))"
    call = next(line for line in map(ast.unparse, ast.parse(code[at]).body) if "= train(" in line)
    call = f"{call[:-1]}, lr=0.003)"  # slow trials would only make the test longer
    resuming = f"{call[:-1]}, {RESUME})"
    cells = ["\n".join([*code[:at], slow]), call, f"slow.remove()\n{resuming}", "run", *NARROW.values()]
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


class Lab:
    "The page, as a user works it."

    def __init__(self, page, folder, shots):
        self.page, self.folder, self.shots = page, folder, shots

    def command(self, name, arguments=None):
        script = "([name, args]) => { window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments or {}])

    def cell(self, which):
        at = 4 + list(NARROW).index(which) if which in NARROW else which
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(at)

    def output(self, which):
        return self.cell(which).locator(".jp-Cell-outputWrapper")

    def run(self, which):
        self.cell(which).locator(".jp-InputPrompt").click()
        self.command("notebook:run-cell")

    def wait(self, condition):
        until(lambda: self.page.wait_for_timeout(50) or condition())

    def save_and_reload(self, is_saved):
        self.command("docmanager:save")
        self.wait(lambda: is_saved((self.folder / "quickstart.ipynb").read_text()))
        self.page.wait_for_timeout(1000)
        self.page.reload()

    def screenshots(self, **cells):
        for theme in ("Dark", "Light") if self.shots else ():
            self.command("apputils:change-theme", {"theme": f"JupyterLab {theme}"})
            self.page.wait_for_timeout(4000)
            for name, which in cells.items():
                self.page.screenshot(
                    path=self.shots / f"{name}-{theme.lower()}.png", clip=self.output(which).bounding_box()
                )

    def cut_off(self, which):
        "The text of all that reaches past the right edge of a cell's output."
        return self.output(which).evaluate(
            """output => [...output.querySelectorAll('.jp-OutputArea-output, .jp-OutputArea-output div')]
                .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.innerText)"""
        )


def quickstart(lab):
    page, folder, command, cell, wait = lab.page, lab.folder, lab.command, lab.cell, lab.wait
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
    assert len(heights := page.evaluate("[...window.heights]")) == 1, heights
    assert Run(folder / "out" / "digits").status == "running"

    page.locator('[data-command="notebook:interrupt-kernel"]').click()
    lab.output(1).get_by_text("Stopped. out/digits/run-001 is saved at step").wait_for()
    text = lab.output(1).inner_text()
    assert f"{RESUME})" in text and "Traceback" not in text, text
    assert Run(folder / "out" / "digits").status == "stopped"
    lab.run(2)
    cell(2).get_by_text("finished after").wait_for()
    wait(lambda: "3" in cell(2).locator(".jp-InputPrompt").inner_text())
    lab.run(3)
    cell(3).locator(FIGURE).first.wait_for()
    final = cell(2).locator(FIGURE).get_attribute("src")

    lab.save_and_reload(lambda text: text.count("image/png") >= 4)
    cell(2).locator(FIGURE).wait_for()
    assert [cell(i).locator(FIGURE).count() for i in (1, 2)] == [1, 1]
    assert cell(2).locator(FIGURE).get_attribute("src") == final and cell(2).locator("table").count() >= 1
    lab.screenshots(stopped=1, finished=2, report=3)


def sweep(lab):
    "The view fits, says how old it is after a reload, and one press of stop ends the loop and the queued cell."
    page, output = lab.page, lab.output("sweep")
    page.get_by_text("| Idle").wait_for()
    lab.run("sweep")
    lab.run("queued")
    output.get_by_text(" left").first.wait_for()
    output.get_by_text("at step").first.wait_for()
    output.locator("img").wait_for()
    assert output.locator("progress").count() == 2 and not lab.cut_off("sweep"), lab.cut_off("sweep")
    shrunk = output.locator("img").evaluate("image => image.width / image.naturalWidth")
    assert shrunk > 0.8, shrunk
    lab.screenshots(running="sweep")

    lab.save_and_reload(lambda text: "Updated " in text)
    output.get_by_text("To see it live again, enter Run('out/sweep/run-001') in another notebook").wait_for()
    assert re.search(r"Updated \d+ \w+ \d\d:\d\d:\d\d", output.inner_text())
    page.wait_for_function("window.jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel")
    lab.command("notebook:interrupt-kernel")
    lab.wait(lambda: Run(lab.folder / "out" / "sweep").status == "stopped")
    page.get_by_text("| Idle").wait_for()


def what_next(lab):
    lab.run("mistake")
    lab.output("mistake").get_by_text("The layer is head.3 of Net").wait_for()
    lines = lab.output("mistake").inner_text().splitlines()
    assert len(lines) < 50 and any("logits = self.head(" in line for line in lines), lines
    assert len(list((lab.folder / "out" / "sweep").glob("run-*"))) == 1 and not (lab.folder / "went-on").exists()

    lab.run("help")
    lab.output("help").get_by_text("Examples").wait_for()
    _, _, text = lab.output("help").inner_text().partition("Examples")
    explained = set(re.findall(r"^(\w+)(?:=.+)?\n +\S", text, flags=re.MULTILINE))
    assert not (unexplained := set(inspect.signature(train).parameters) - explained), unexplained


def in_the_background(lab):
    "The view moves while other cells run, and a displayed `Run` brings it back after a reload."

    def moves(which):
        pictures, figure = set(), lab.output(which).locator("img")
        lab.wait(lambda: pictures.add(figure.get_attribute("src")) or len(pictures) >= 3)

    lab.run("background")
    lab.run("meanwhile")
    lab.output("meanwhile").get_by_text("The kernel is free").wait_for()
    moves("background")
    lab.run("watch")
    lab.output("watch").get_by_text("The stop button ends only the watching").wait_for()
    lab.command("notebook:interrupt-kernel")
    lab.output("watch").get_by_text("Stopped watching").wait_for()
    moves("background")
    lab.screenshots(background="background")

    lab.save_and_reload(lambda text: "in any cell" in text)
    lab.output("background").get_by_text("enter Run('out/other/run-001') in any cell").wait_for()
    lab.page.get_by_text("| Idle").wait_for()
    lab.run("shown")
    moves("shown")
    lab.run("failing")
    lab.output("failing").get_by_text("The whole traceback").wait_for()
    assert len(lines := lab.output("failing").inner_text().splitlines()) < 25 and "Error" in "".join(lines), lines

    lab.run("compare")
    lab.output("compare").get_by_text("is the best of 3 runs").wait_for()
    lab.output("shown").get_by_text("finished after").wait_for()
    assert lab.output("shown").locator("img").count() == 1
    lab.run("again")
    lab.output("again").get_by_text("finished after").wait_for()
    assert lab.output("again").locator("img").count() == 1
    assert not (hidden := lab.cut_off("compare") + lab.cut_off("again")), hidden
    lab.screenshots(**{name: name for name in ("mistake", "help", "failing", "compare", "again")})


def main(shots=None):
    (folder := tmp()).mkdir()
    write_notebook(folder)
    server, url = start_lab(folder)
    try:
        with sync_playwright() as playwright:
            chromium = shutil.which("chromium") or shutil.which("google-chrome")
            browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
            page = browser.new_page(viewport={"width": 1400, "height": 6000})
            page.set_default_timeout(180_000)
            page.goto(url)
            quickstart(lab := Lab(page, folder, shots and Path(shots)))
            lab.command("application:toggle-left-area")
            page.set_viewport_size({"width": 800, "height": 16000})
            sweep(lab)
            what_next(lab)
            in_the_background(lab)
    finally:
        server.terminate()
        server.wait()
    print("JupyterLab: the view updated in place, stopped, resumed, came through reloads and fits in 800 px.")


if __name__ == "__main__":
    main(*sys.argv[1:])
