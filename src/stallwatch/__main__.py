"""`python -m stallwatch`."""

import sys

from stallwatch._cli import main

if __name__ == "__main__":
    sys.exit(main())
