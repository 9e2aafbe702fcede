"""`swb serve`, with clocks that run ahead by the minutes written in $HOME/skipped."""

import sys
from pathlib import Path

from swb.__main__ import main
from swb.log.world import World


def ahead(clock):
    return lambda world: clock(world) + int((Path.home() / "skipped").read_text()) * 60_000


World.wall_ms, World.steady_ms = ahead(World.wall_ms), ahead(World.steady_ms)
sys.argv[1:] = ["serve"]
sys.exit(main())
