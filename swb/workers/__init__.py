"""Workers: processes that take tasks and answer mail with nobody at a keyboard.

One loop (`worker.Worker`) talks to agentd through the public API and hands each piece of work to
a back end (`backend.Backend`). Back ends that need an extra import it only when they are chosen.
"""
