import sys

from swb.thin.main import main

sys.exit(main())
