import sys

from glisk.cli import main

sys.exit(main())
