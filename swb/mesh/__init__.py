"""How hosts find each other, prove who they are, and exchange the log."""
