"""What the launcher runs, as `python -I -S start.py PROGRAM VERB ...`.

Python compiles a script anew at each start, so this one is tiny, and the rest is imported.
"""

import sys

if __name__ == "__main__":
    sys.path.append(__file__.rsplit("/", 3)[0])
    del sys.argv[0]
    if sys.argv[1] == "hook":
        from swb.thin.hook import main_and_exit

        main_and_exit(sys.argv[2:])
    from swb.thin.command import run

    sys.exit(run())
