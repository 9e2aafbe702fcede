"""TLS inside a pipe, which keeps relays from reading, changing or replaying what it carries.

The two ends prove who they are as they do on a link: the opener pins the other's key, and signs a
fresh challenge together with that key.
"""

import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress

from swb.log.keys import HostKey, Purpose, host_id, is_signed
from swb.mesh import handshake
from swb.mesh.pipes import Bytes, Pipe
from swb.protocol.errors import PeerFault

NONCE_BYTES, KEY_BYTES, SIGNATURE_BYTES = 32, 32, 64
_RECORD_BYTES = 16 * 1024


class Tunnel:
    """Reads and writes like its pipe, once `connect` or `accept` has returned."""

    def __init__(self, pipe: Pipe, context: ssl.SSLContext, *, is_server: bool) -> None:
        self._pipe = pipe
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)

    async def connect(self, key: HostKey, server_key: bytes) -> None:
        # The challenge comes ahead of the server's first flight, which saves a round trip.
        self._continue_handshake()
        while self._incoming.pending < NONCE_BYTES:
            await self._fill()
        nonce = self._incoming.read(NONCE_BYTES)
        await self._finish_handshake()
        if handshake.key_of(self._tls) != server_key:
            raise PeerFault("a different host answered")
        self.write([key.public + key.sign(Purpose.STREAM, nonce + server_key + key.public)])

    async def accept(self, key: HostKey, nonce: bytes, is_member: Callable[[str], bool]) -> str:
        """Gives the id of the host at the other end."""
        self._pipe.write([nonce])
        await self._finish_handshake()
        proof = b""
        while missing := KEY_BYTES + SIGNATURE_BYTES - len(proof):
            if piece := self._decrypt(missing):
                proof += piece
            else:
                await self._fill()
        theirs, signature = proof[:KEY_BYTES], proof[KEY_BYTES:]
        if not is_member(host_id(theirs)):
            raise PeerFault("it is not known as a member")
        if not is_signed(theirs, Purpose.STREAM, nonce + key.public + theirs, signature):
            raise PeerFault("its proof is badly signed")
        return host_id(theirs)

    def write(self, pieces: Iterable[Bytes]) -> None:
        self._tls.write(b"".join(pieces))
        self._pipe.write([self._outgoing.read()])

    def read(self) -> list[Bytes]:
        self._take_in()
        return list(iter(lambda: self._decrypt(_RECORD_BYTES), b""))

    def _decrypt(self, max_bytes: int) -> bytes:
        try:
            return self._tls.read(max_bytes)
        except ssl.SSLWantReadError:
            return b""
        except ssl.SSLError:
            raise PeerFault("its bytes were changed on the way") from None

    def _continue_handshake(self) -> bool:
        """True once it is complete."""
        try:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                return True
            return False
        except ssl.SSLError:
            raise PeerFault("its TLS handshake failed") from None
        finally:
            self._pipe.write([self._outgoing.read()])

    async def _finish_handshake(self) -> None:
        while not self._continue_handshake():
            await self._fill()

    async def _fill(self) -> None:
        await self._pipe.wait_readable()
        self._take_in()

    def _take_in(self) -> None:
        for piece in self._pipe.read():
            self._incoming.write(piece)
