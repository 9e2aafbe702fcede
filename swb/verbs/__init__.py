"""Command-line verbs generated from the operations. Both the CLI and agentd run them."""
