"""Keeps the roster in step with Codex's app-server, since no hook runs before the first prompt."""

from contextlib import suppress

from swb.features.sessions import Mailbox
from swb.harnesses import codex
from swb.harnesses.delivery import Delivery
from swb.harnesses.greeting import Greeting
from swb.harnesses.identity import Identity
from swb.harnesses.waking import Waking
from swb.node.feature import Feature
from swb.node.node import Node
from swb.protocol.caller import Caller


class CodexThreads(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._identity, self._delivery = node.feature(Identity), node.feature(Delivery)
        self._watched: set[str] = set()

    def watch(self, caller: Caller) -> None:
        """Follow the app-server that started a channel, for as long as it runs."""
        if (home := codex.home(caller.env)) not in self._watched:
            self._watched.add(home)
            watching = self.node.spawn(self._watch(home, caller))
            watching.add_done_callback(lambda _: self._watched.discard(home))

    async def _watch(self, home: str, caller: Caller) -> None:
        with suppress(codex.CodexUnavailable):
            while True:
                # A connection each time: one that stayed could be subscribed to new threads,
                # which would keep them loaded.
                async with codex.app_server(home, timeout_s=None) as listener:
                    await self._look(home, caller)
                    await listener.wait_for_thread_news()

    async def _look(self, home: str, caller: Caller) -> None:
        threads = []
        async with codex.app_server(home) as server:
            for thread_id in sorted(await server.loaded()):  # Thread ids start with the time.
                with suppress(codex.CodexUnavailable):  # It may have closed meanwhile.
                    threads.append(await server.thread(thread_id))
        for thread in (thread for thread in threads if thread.is_session):
            mailbox = self._identity.current("codex", thread.id)
            if mailbox := mailbox or await self._adopt(thread, caller):
                line = self._delivery.line(mailbox)
                if not line.hooked:
                    self._delivery.set_busy(line, thread.status.type == "active")
                self.node.feature(Waking).route(mailbox, caller)

    async def _adopt(self, thread: codex.Thread, caller: Caller) -> Mailbox | None:
        process = await self._identity.process(caller, "codex", thread.id)
        if process is None:
            return None
        if process.watchable and (others := self._identity.with_pid(process.pid)):
            # /clear leaves the old thread loaded. The next prompt says which one is meant.
            for line in (self._delivery.line(m) for m in others if m.session_id < thread.id):
                if line.passed_over != thread.id:
                    line.passed_over = thread.id
                    self._delivery.obstruct(line, codex.LEFT)
            return None
        mailbox = await self._identity.session(
            caller, "codex", thread.id, cwd=thread.cwd, model=thread.model
        )
        if mailbox:
            self.node.feature(Greeting).greet(mailbox)
        return mailbox
