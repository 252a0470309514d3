import os

from engines import use_plain_cpu

use_plain_cpu()
os.environ["KVTIDE_BUDGET"] = "10%"  # vLLM loads its plugins once in a process.
