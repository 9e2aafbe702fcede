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

    def call_at(self, when, callback, *args, context=None):
        # asyncio fires a timer up to a nanosecond early. A real clock would then catch up by
        # itself, but a loop that waits for the rest of its time would spin on this one for ever.
        def fire():
            self._clock.now = max(self._clock.now, when)
            callback(*args)

        return super().call_at(when, fire, context=context)
