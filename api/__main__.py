"""`python -m opswitch`."""

import sys

from opswitch.cli import main

if __name__ == "__main__":
    sys.exit(main())
