"""The operations served as REST, MCP, channel tools and command-line verbs."""
