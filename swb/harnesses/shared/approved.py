"""The tools and verbs that `swb install` lets a session use without asking."""

# None of them starts a process or changes the mesh.
_MAIL = ("peers", "heartbeat", "send", "reply", "inbox", "ack", "status", "thread")
_CLAIMS = ("claim", "release", "handoff", "claims")
VERBS = ("whoami", *_MAIL, *_CLAIMS)
TOOLS = (*_MAIL, *_CLAIMS)
