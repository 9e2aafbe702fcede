"""An event loop whose clock jumps to the next timer, so waiting is free and replays exactly."""

import asyncio
import selectors


class _NoWaiting(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is waiting and no timer is set"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _NoWaiting()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now
