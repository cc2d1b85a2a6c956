"200 SIGKILLs at seeded random moments, and how many of them ended bit-identical."

import subprocess
import sys
from pathlib import Path

sys.exit(subprocess.call([sys.executable, Path(__file__).parent.parent / "tests" / "killing.py", "200"]))
