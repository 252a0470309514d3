import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python"))  # For sidecar.py.

from engines import use_plain_cpu

use_plain_cpu()
os.environ["KVTIDE_BUDGET"] = "10%"  # vLLM loads its plugins once in a process.
