"""Each host's part in a move, as far as the log goes. Other features add what a session holds."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from swb.features.sessions.directory import Mailbox
from swb.features.sessions.feature import Sessions
from swb.features.sessions.moves import Move, MoveDecided, MoveOffered, Moves
from swb.node import Feature, Node
from swb.protocol.errors import Conflict, InvalidArgument


class Takeover(Feature):
    def setup(self, node: Node) -> None:
        self.moves = node.feature(Moves)
        self._sessions = node.feature(Sessions)
        self._directory = self._sessions.directory
        # Each may give a reason why a session can't leave this host.
        self.obstacles: list[Callable[[Mailbox], str | None]] = []
        # Called inside the target's write, with the old mailbox and the new.
        self.on_arrival: list[Callable[[Mailbox, Mailbox], None]] = []
        self._sessions.liveness.on_death.insert(0, self._is_leaving)

    # The source

    def check(self, mailbox: Mailbox) -> None:
        """Raises unless a session of this host may be offered."""
        reasons = (obstacle(mailbox) for obstacle in (self._obstacle, *self.obstacles))
        if reason := next(filter(None, reasons), None):
            raise Conflict(f"{self._directory.label(mailbox)} can't move: {reason}.")

    def _obstacle(self, mailbox: Mailbox) -> str | None:
        if move := self.moves.undecided(mailbox.id):
            return f"it is waiting to hear whether {self.node.members.name(move.target)} took it"
        return "it has ended" if self._directory.is_gone(mailbox) else None

    def offer(self, move: Move) -> None:
        """Inside a write. Only the target can end the move after this."""
        self.check(self._directory.mailboxes[move.mailbox])
        self.node.emit(MoveOffered(*move))

    async def _is_leaving(self, mailbox: Mailbox) -> bool:
        """Ending it would give up claims and tasks that the target may already have."""
        return self.moves.undecided(mailbox.id) is not None

    # The target

    def accept(self, move: Move, successor_id: str) -> Mailbox:
        """Inside a write. This host must hold all that the source held when it made the offer."""
        old, new = (self._directory.mailboxes.get(each) for each in (move.mailbox, successor_id))
        if self.moves.undecided(move.mailbox) != move or not old or self._directory.is_gone(old):
            raise Conflict("The session ended while it was being moved.")
        if not new or new.ended:
            raise Conflict("The new session ended as soon as it had started.")
        self.node.emit(MoveDecided(move.id, move.mailbox, new.id))
        new = replace(new, summary=old.summary, capabilities=old.capabilities)
        with suppress(InvalidArgument):  # A session here has that name, so it keeps its own.
            new = self._sessions.take_name(new, old.name)
        self._sessions.save(new)
        for listener in self.on_arrival:
            listener(old, new)
        return new

    def refuse(self, move: Move) -> None:
        """Inside a write, once nothing of the session is running here."""
        if self.moves.undecided(move.mailbox) == move:
            self.node.emit(MoveDecided(move.id, move.mailbox))

    # The source again

    def settle(self) -> None:
        # Before tasks and claims see the change, so that they find the old session ended.
        while self.moves.newly_moved:
            old_id, new_id = self.moves.newly_moved.popitem()
            old = self._directory.mailboxes.get(old_id)
            if old and old.host == self.node.host and old.successor != new_id:
                self._sessions.save(replace(old, ended="ended", successor=new_id))
