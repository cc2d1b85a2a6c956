"What the tests of views and callbacks read from a run's folder."

import json
import re
from types import SimpleNamespace


def exhibits(run):
    "What callbacks have shown, in that order, by `exhibits/index.jsonl`. A step that was done again counts once."
    folder, found = run.path / "exhibits", {}
    lines = (folder / "index.jsonl").read_text().split("\n") if folder.exists() else []
    for line in map(json.loads, filter(None, lines)):
        items = [SimpleNamespace(**item, path=folder / item["file"]) for item in line["items"]]
        for item in items:
            item.text = item.path.read_bytes().decode() if item.path.suffix == ".txt" else None
        found[line["title"], line["step"]] = SimpleNamespace(title=line["title"], step=line["step"], items=items)
    return list(found.values())


def notices(run):
    "The first line of each entry of `log.txt` that the user was shown."
    return re.findall(r"^\S+ \S+ ! (.*)", (run.path / "log.txt").read_text(), re.MULTILINE)
