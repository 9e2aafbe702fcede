"""A running host without its sockets: group commit, the exchange, and the base of every feature."""
