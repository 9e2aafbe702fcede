"""Tokens that each act as one session, for a container or a script on another machine."""

from swb.features.tokens import shapes
from swb.features.tokens.feature import PREFIX, Token, Tokens, revoked

FEATURES = (Tokens,)

__all__ = ["FEATURES", "PREFIX", "Token", "Tokens", "revoked", "shapes"]
