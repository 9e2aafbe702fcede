"""The `swb` command. It tries the thin client first, because the full CLI is slow to load."""

import sys

from swb.thin import command


def main() -> int:
    if (code := command.run()) is not None:
        return code
    from swb.cli import app

    return app.run()


if __name__ == "__main__":
    sys.exit(main())
