"""Works out which session a shell or a hook belongs to."""

from typing import Annotated

from swb.features.sessions import Mailbox, Sessions
from swb.features.sessions.directory import OPERATOR
from swb.features.sessions.shapes import Register, Registered
from swb.node.feature import Feature
from swb.node.operations import Request, Verb, doc, operation
from swb.protocol.caller import Caller


class WhoAmI(Request):
    caller: Caller
    register: Annotated[bool, doc("Register this session if it isn't.")] = False


class Harnesses(Feature):
    @operation(verb=Verb("whoami", "swb whoami --register", thin=True), mcp=False)
    async def whoami(self, request: WhoAmI) -> Registered:
        """Say which session this shell acts as."""
        sessions, env = self.node.feature(Sessions), request.caller.env
        if request.register and "SWB_SESSION_ID" in env:
            harness = env.get("SWB_HARNESS", "shell")
            return await self.register(request.caller, harness, env["SWB_SESSION_ID"])
        return sessions.registered(await self.identify(request.caller))

    async def identify(self, caller: Caller) -> Mailbox:
        directory, env = self.node.feature(Sessions).directory, caller.env
        found = directory.by_session(env.get("SWB_HARNESS", "shell"), env.get("SWB_SESSION_ID", ""))
        return found or directory.own(env.get("SWB_AGENT_ID") or OPERATOR)

    async def register(self, caller: Caller, harness: str, session_id: str) -> Registered:
        pid = int(caller.env.get("SWB_SESSION_PID", 0))
        request = Register(harness, session_id, pid, proc_start=caller.env.get("SWB_PROC_START"))
        return await self.node.feature(Sessions).register(request)


FEATURES: list[type[Feature]] = [Harnesses]
