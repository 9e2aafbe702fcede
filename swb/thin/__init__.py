"""The client that starts once per hook or command. It imports only what the interpreter has loaded.

Even `json` and `socket` would each double its time, so agentd does all the parsing.
"""
