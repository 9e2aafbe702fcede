"""The full command line. The busiest verbs usually bypass it: see `swb.thin.command`."""
