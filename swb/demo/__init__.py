"""`swb demo`: three real daemons, and a narrated exchange between their sessions."""
