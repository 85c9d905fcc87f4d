import sys

from agl._cli.commands import main

sys.exit(main())
