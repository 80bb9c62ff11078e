import sys

from prebuilt.cli.main import main

sys.exit(main())
