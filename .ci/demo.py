"""Executes the quickstart in a real kernel, and prints what its last cell prints.

Given a folder that has Colab's ipython and ipykernel, the kernel is made of those.
"""

import os
import sys
from importlib.metadata import distributions, requires
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from packaging.requirements import Requirement

guides = Path(__file__).parent.parent / "nbs" / "guides"
notebook = nbformat.read(guides / "quickstart.ipynb", as_version=4)
last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
for shell in sys.argv[1:]:
    versions = {each.name: each.version for each in distributions(path=[shell])}
    ours = [each for each in map(Requirement, requires("trainlib")) if each.name in ("ipython", "ipykernel")]
    assert ours and all(versions[each.name] in each.specifier for each in ours), "installing would replace the shell"
    os.environ["PYTHONPATH"] = os.pathsep.join([os.path.abspath(shell), *filter(None, [os.getenv("PYTHONPATH")])])
    last.source += "\nimport IPython, ipykernel"
    last.source += "\nassert [IPython.__version__, ipykernel.__version__] == [{ipython!r}, {ipykernel!r}]".format(
        **versions
    )
NotebookClient(notebook, resources={"metadata": {"path": str(guides)}}).execute()
outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
assert not any("spiked" in str(output) for output in outputs), "a healthy run has a warning"
print("".join(output.get("text", "") for output in last.outputs).replace(" out/", " nbs/guides/out/"), end="")
