import sys

from agl._cli import main

sys.exit(main())
