"""Other tools, measured beside swb."""
