"Runs nbdev_test with the given arguments and closes with a count, which nbdev_test does not print."

import os
import re
import subprocess
import sys

from fastcore.basics import num_cpus

# One worker more than there are cores, since many tests wait for a process, a server or the disk.
workers = min(num_cpus() + 1, 8)
command = ["nbdev_test", "--do_print", "--timing", f"--n_workers={workers}", *sys.argv[1:]]
# Notebooks run side by side, so each gets one thread.
env = {**os.environ, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
started = failed = 0
in_failures = False
with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
    for line in process.stdout:
        print(line, end="", flush=True)
        started += len(re.findall(r"Starting \S.*?\.ipynb", line))
        failed += in_failures and line.strip().endswith(".ipynb")
        in_failures |= "nbdev Tests Failed" in line
if process.returncode and not failed:  # nbdev_test itself died, so no result can be trusted
    failed = max(started, 1)
if not started:
    print("No notebook ran.")
print(f"{max(started - failed, 0)} passed, {failed} failed")
sys.exit(1 if failed or not started else 0)
