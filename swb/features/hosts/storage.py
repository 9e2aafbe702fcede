"""Tells the operator what this host has lost, or could not apply."""

from swb.features.hosts.shapes import AcknowledgeLoss, ReadStorage, StorageReport
from swb.log import losses
from swb.log.losses import LOSS, Loss
from swb.node import Feature, Verb, operation
from swb.protocol.text import counted


class Storage(Feature):
    @operation(verb=Verb("storage"), read_only=True, mcp=False)
    async def storage(self, request: ReadStorage) -> StorageReport:
        """Say what damage to this host's database has cost, and what has failed."""
        return self.report()

    @operation(verb=Verb("storage acknowledge"), mcp=False)
    async def storage_acknowledge(self, request: AcknowledgeLoss) -> StorageReport:
        """Accept a loss, and stop waiting for other hosts to make it good."""

        def acknowledge() -> None:
            losses.give_up(self.node.log)
            self.node.log.set_local(LOSS, None)

        await self.node.write(acknowledge)
        # A change of presence makes the dashboard look again.
        self.node.announce("loss_acknowledged_ms", self.node.world.wall_ms())
        return self.report()

    def report(self) -> StorageReport:
        log = self.node.log
        return StorageReport(log.failures.in_words(), log.count_unreadable(), self._loss_in_words())

    def _loss_in_words(self) -> str | None:
        loss, said = self.node.log.local(LOSS, Loss) or Loss(), []
        if loss.events:
            at_most = "about " if loss.uncounted else ""
            said.append(f"It lost {at_most}{counted(loss.events, 'event')} that no other host had.")
        if missing := losses.count_missing(self.node.log):
            unheard = ", ".join(map(self.node.members.name, self.node.refill.unheard()))
            said.append(
                f"It lacks {counted(missing, 'event')}, and waits for {unheard or 'other hosts'} "
                "to send them. Until then it gives out no tasks and confirms no claims. "
                "Acknowledging ends the wait, and drops those events on every host."
            )
        if loss.uncounted:
            said.append("Its newest records may be lost too, unless another host had them.")
        if loss.local_values:
            said.append(
                "It may have lost unused invites, dashboard sign-ins, and its notes of which "
                "documents each session had read."
            )
        if not said:
            return None
        return f"The database was damaged. {' '.join(said)} The damaged file is {loss.kept_in}."
