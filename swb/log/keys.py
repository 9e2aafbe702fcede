"""A host's Ed25519 identity."""

from base64 import b32encode
from enum import Enum
from functools import lru_cache
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from swb.protocol.ids import HOST_ID_LENGTH


class Purpose(Enum):
    """Signed ahead of the message, so that no signature can be reused for another purpose."""

    RECORD = b"swb record\0"
    HELLO = b"swb hello\0"
    VOUCHER = b"swb voucher\0"
    REQUEST = b"swb request\0"
    STREAM = b"swb stream\0"


class HostKey:
    def __init__(self, seed: bytes) -> None:
        self.private = Ed25519PrivateKey.from_private_bytes(seed)
        self.public = self.private.public_key().public_bytes_raw()
        self.host = host_id(self.public)

    def sign(self, purpose: Purpose, message: bytes) -> bytes:
        return self.private.sign(purpose.value + message)


_public_key = lru_cache(maxsize=256)(Ed25519PublicKey.from_public_bytes)


def is_signed(key: bytes, purpose: Purpose, message: bytes, signature: bytes) -> bool:
    try:
        _public_key(key).verify(signature, purpose.value + message)
    except InvalidSignature:
        return False
    return True


def base32(data: bytes) -> str:
    return b32encode(data).decode().rstrip("=").lower()


def host_id(key: bytes) -> str:
    return base32(sha256(key).digest())[:HOST_ID_LENGTH]
