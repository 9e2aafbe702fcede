"""Tells the operator what this host has lost, or could not apply."""

from collections.abc import Iterable
from typing import Annotated

from swb.log import losses
from swb.log.losses import LOSS, Loss
from swb.node import Answer, Block, Feature, Line, Request, Verb, doc, operation

HOW_TO_ACKNOWLEDGE = "To accept that, run `swb storage acknowledge`."
HOW_TO_MEND = "That is a bug, and agentd's log has the details. Upgrade swb, or restart agentd."


class ReadStorage(Request):
    pass


class AcknowledgeLoss(Request):
    pass


class StorageReport(Answer):
    failures: Annotated[list[str], doc("Parts of swb that failed, and were left out.")]
    unreadable: Annotated[int, doc("Events that this version stores but can't read.")]
    loss: Annotated[str | None, doc("What damage has cost, until it is acknowledged.")] = None

    def view(self) -> Iterable[Block]:
        yield (
            Line(f"{self.loss} {HOW_TO_ACKNOWLEDGE}", "red") if self.loss else "No loss to report."
        )
        yield from (Line(f"{failure}. {HOW_TO_MEND}", "red") for failure in self.failures)
        if self.unreadable:
            yield Line(self.unreadable_in_words(), "yellow")

    def unreadable_in_words(self) -> str:
        return (
            f"This host can't read {_events(self.unreadable)}: of a newer swb, or nested too deep. "
            "If `swb hosts` shows a newer version, upgrade this one."
        )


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
            said.append(f"It lost {at_most}{_events(loss.events)} that no other host had.")
        if missing := losses.count_missing(self.node.log):
            unheard = ", ".join(map(self.node.members.name, self.node.refill.unheard()))
            said.append(
                f"It lacks {_events(missing)}, and waits for {unheard or 'other hosts'} to send "
                "them. Until then it gives out no tasks and confirms no claims. Acknowledging "
                "ends the wait, and drops those events on every host."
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


def _events(count: int) -> str:
    return f"{count:,} event{'' if count == 1 else 's'}"
