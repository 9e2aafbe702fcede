"""The promises of handoffs that the receiver's host decides, for the replay in claims.py.

An offer has one outcome, a claim has one open offer, and a claim moves only by that offer.
"""

from swb.protocol.ids import host_of


class Offers:
    def __init__(self, sim):
        self._sim, self._latest = sim, {}
        # A restored host forgets what it decided, and a removed one may not know that it is.
        self._unsure = {host.id for host in sim.hosts if host.restores or host is sim.removed}

    def open_for(self, claim):
        return [
            offer
            for offer in self._latest.values()
            if offer.is_open and offer.giver == claim.holder and claim.id in offer.claim_ids
            if self._is_sure(offer)
        ]

    def note(self, offer):
        before = self._latest.get(offer.id)
        if before and not before.is_open:
            assert offer.is_open or not self._is_sure(offer), f"{before} also ended as {offer}"
            return
        if not before and self._is_sure(offer):
            others = [
                o for o in self._latest.values() if o.is_open and o.claim_id == offer.claim_id
            ]
            assert not any(map(self._is_sure, others)), f"{offer} was made during {others}"
        self._latest[offer.id] = offer
        self._sim.fired[f"offer {offer.state}"] += 1

    def check_move(self, before, claim, origin):
        """`before` may be over, if its giver let go and the receiver had not heard."""
        if {before.host, claim.host} & self._unsure:
            return
        assert [offer.receiver for offer in self.open_for(before)] == [claim.holder], claim
        assert (claim.host, claim.handoffs) == (origin.host, before.handoffs + 1), claim
        assert claim.rank == before.rank or not (before.rank and before.is_open), claim
        assert claim.certainty != "confirmed" or before.certainty == "confirmed", claim

    def _is_sure(self, offer):
        return not {host_of(offer.giver), host_of(offer.receiver)} & self._unsure
