"""The daemon: a node behind a Unix socket and a TCP listener."""
