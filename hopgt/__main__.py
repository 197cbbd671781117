import sys

from hopgt.cli import main

sys.exit(main())
