import sys

from jaxtca.cli import main

sys.exit(main())
