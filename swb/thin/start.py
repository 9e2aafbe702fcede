"""What the launcher calls for hooks and the channel, in an interpreter started with `-I -S`.

A launcher outlives upgrades, so this file's name and its function must stay.
"""

import sys


def main() -> None:
    """The arguments are those of the `swb` command, with its path first."""
    del sys.argv[0]
    if sys.argv[1] == "hook":
        from swb.thin.hook import main_and_exit

        main_and_exit(sys.argv[2:])
    from swb.thin.command import run

    sys.exit(run())
