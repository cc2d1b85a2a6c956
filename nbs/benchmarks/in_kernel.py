"Runs part of a benchmark in a real Jupyter kernel, so that the display is on."

import json
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))


def in_kernel(module, call):
    "Print the lines that `module.call` returns. Returns the size in bytes of what the cell would save."
    from kit import Kernel

    with Kernel() as kernel:
        kernel.run(f"import sys; sys.path.insert(0, {str(HERE)!r}); import {module}")
        outputs = kernel.run(f"lines = {module}.{call}")
        print(kernel.text("print(*lines, sep='\\n')"), end="", flush=True)
    return len(json.dumps(outputs))
