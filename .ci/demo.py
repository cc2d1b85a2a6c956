"Executes the quickstart in a real kernel, and prints what its last cell prints."

from pathlib import Path

import nbformat
from nbclient import NotebookClient

guides = Path(__file__).parent.parent / "nbs" / "guides"
notebook = nbformat.read(guides / "quickstart.ipynb", as_version=4)
NotebookClient(notebook, resources={"metadata": {"path": str(guides)}}).execute()
last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
print("".join(output.get("text", "") for output in last.outputs).replace(" out/", " nbs/guides/out/"), end="")
