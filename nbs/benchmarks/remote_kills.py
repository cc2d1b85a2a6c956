"100 SIGKILLs of runs on an S3 server on loopback, each followed by a resume on an empty disk."

import subprocess
import sys
from pathlib import Path

sys.exit(subprocess.call([sys.executable, Path(__file__).parent.parent / "tests" / "s3_killing.py", "100"]))
