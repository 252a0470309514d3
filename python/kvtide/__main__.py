"""`python -m kvtide` is the kvtide command."""

import sys

from kvtide._cli.main import main

sys.exit(main())
