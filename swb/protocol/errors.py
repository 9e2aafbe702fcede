"""Errors that reach a caller. Each message says what happened and what to do."""


class SwbError(Exception):
    code = "internal"
    status = 500

    def as_json(self) -> dict[str, str]:
        return {"error": str(self), "code": self.code}


class InvalidArgument(SwbError):
    code, status = "invalid_argument", 400


class InvalidJson(SwbError):
    code, status = "invalid_json", 400


class HoldsSecret(SwbError):
    """A text that would be logged has a credential in it."""

    code, status = "holds_secret", 400


class Unauthorized(SwbError):
    code, status = "unauthorized", 401


class Forbidden(SwbError):
    code, status = "forbidden", 403


class Unregistered(SwbError):
    code, status = "unregistered", 404


class UnknownRecipient(SwbError):
    code, status = "unknown_recipient", 404


class NotFound(SwbError):
    code, status = "not_found", 404


class MsgIdConflict(SwbError):
    code, status = "msg_id_conflict", 409


class AmbiguousRecipient(SwbError):
    code, status = "ambiguous_recipient", 409


class Conflict(SwbError):
    """The request is well formed, but the present state rules it out."""

    code, status = "conflict", 409


class TooLarge(SwbError):
    code, status = "too_large", 413


class RateLimited(SwbError):
    code, status = "rate_limited", 429


class Unreachable(SwbError):
    """Another host has to answer, and can't be reached."""

    code, status = "unreachable", 503


class StorageFull(SwbError):
    code, status = "storage_full", 507


class DaemonFailed(SwbError):
    """agentd can't start, or a client can't talk to it."""

    code, status = "daemon_failed", 503


ERRORS = {SwbError.code: SwbError} | {kind.code: kind for kind in SwbError.__subclasses__()}


def error_from_json(answer: dict[str, str]) -> SwbError:
    return ERRORS.get(answer["code"], SwbError)(answer["error"])


class PeerFault(Exception):
    """Another host broke the protocol. It costs that host its link, and nothing more."""
