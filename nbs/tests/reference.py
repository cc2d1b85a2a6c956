"""Renders the help of the public names into guides/reference.ipynb. `make reference` runs it.

A Markdown cell that begins `<!-- help: train Run -->` is filled with the help of those names.
"""

import doctest
import inspect
import json
import re
from pathlib import Path

import trainlib
from trainlib.base.docstrings import PROSE, entries, group_entries, names_in, sections, with_default
from trainlib.loop.state import State

PAGE = Path(__file__).parent.parent / "guides" / "reference.ipynb"
MARK = re.compile(r"<!-- help: (.*) -->")
PUBLIC = {name: getattr(trainlib, name) for name in trainlib.__all__ if name != "metrics"}
PUBLIC |= {name: getattr(trainlib.metrics, name) for name in trainlib.metrics.__all__} | {"State": State}
WITH_MEMBERS = ("Run", "State", "Callback", "Shards")
LONG = 30  # arguments


def members(kind):
    "The public methods and properties, in the order in which they are defined."
    found = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items() if name[0] != "_"}
    return {name: each for name, each in found.items() if callable(each) or isinstance(each, property)}


def parameters(f):
    "Those that a user passes."
    if f is State or not callable(f):
        return {}
    return {name: p for name, p in inspect.signature(f).parameters.items() if name != "self"}


def examples(f):
    return doctest.DocTestParser().get_examples(sections(f.__doc__).get("Examples", ""))


def _line(text):
    "Text as one line of Markdown. Quoted values become code, which keeps their quotes straight."
    return re.sub(r'`[^`]*`|("[^"]*")', lambda m: f"`{m[1]}`" if m[1] else m[0], " ".join(text.split()))


def _table(title, rows):
    rows = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join([f"{title} | Meaning", ":-- | :------", *rows])


def _call(name, f):
    "The arguments that may be given by position, unless they are all in the table's order, or its first two."
    given = [p.name for p in parameters(f).values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    listed = [each for head, _ in group_entries(f.__doc__) for each in names_in(head)]
    if len(given) < 2 or given in (listed, listed[:2]):
        return ""
    return f"By position: `{name}({', '.join(given + ['...'] * (len(given) < len(parameters(f))))})`"


def _arguments(name, f, seen):
    "A table, or one for each group if it would be long. An argument whose text is already on the page is only named."
    known, tables, repeated = parameters(f), {}, {}
    for title, body in sections(f.__doc__).items():
        for head, text in entries("" if title in PROSE else body).items():
            shown = ", ".join(f"`{with_default(known[each])}`" for each in names_in(head)).replace("<factory>", "{}")
            if (first := seen.setdefault((shown, text), name)) == name:
                tables.setdefault(title if len(known) > LONG else "Argument", []).append((shown, _line(text)))
            else:
                repeated.setdefault(first, []).extend(f"`{each}`" for each in names_in(head))
    yield from (_table(title, rows) for title, rows in tables.items())
    yield " ".join(f"As for `{first}`: {', '.join(names)}." for first, names in repeated.items())


def _members(kind):
    for name, member in members(kind).items():
        known = parameters(member).values()
        shown = [with_default(p) for p in known]
        if keywords := [place for place, p in enumerate(known) if p.kind is p.KEYWORD_ONLY]:
            shown.insert(keywords[0], "*")
        call = f"({', '.join(shown)})" if callable(member) else ""
        yield f"`{name}{call}`", _line(sections(member.__doc__)[""].split("\n\n")[0])


def rendered(name, seen):
    f = PUBLIC[name]
    parts = sections(f.__doc__)
    code = "".join(each.source[:-1] + f"  # {each.want.strip()}" * bool(each.want) + "\n" for each in examples(f))
    blocks = [f"### {name}", *map(_line, parts[""].split("\n\n")), code and f"```python\n{code}```", _call(name, f)]
    blocks += [*_arguments(name, f, seen), "Returns" in parts and f"Returns: {_line(parts['Returns'])}"]
    blocks += [name in WITH_MEMBERS and _table("Member", _members(f))]
    return "\n\n".join(filter(None, blocks))


def refreshed(notebook):
    "`notebook`, with its marked cells rendered anew."
    cells, seen = [], {}
    for cell in notebook["cells"]:
        if mark := MARK.match("".join(cell["source"])):
            text = "\n\n".join([mark[0], *(rendered(name, seen) for name in mark[1].split())])
            cell = cell | {"source": text.splitlines(keepends=True)}
        cells.append(cell)
    return notebook | {"cells": cells}


def stored():
    return json.loads(PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    text = json.dumps(refreshed(stored()), indent=1, sort_keys=True, ensure_ascii=False)
    PAGE.write_text(text + "\n", encoding="utf-8")
