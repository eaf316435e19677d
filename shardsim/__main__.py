import sys

from shardsim.cli import main

sys.exit(main())
