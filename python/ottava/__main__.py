"""Makes `python -m ottava` the same as the `ottava` command."""

import sys

from ottava.tools.cli import main

sys.exit(main())
