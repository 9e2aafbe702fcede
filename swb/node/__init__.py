"""A running host without its sockets. It exports all of the core that a feature is built from."""

from swb.log.projection import Event, Origin, folds
from swb.log.winners import keep_highest, keep_lowest
from swb.node.feature import Feature, Searchable
from swb.node.node import Node
from swb.node.operations import SELF_EVIDENT, Answer, Request, Verb, WaitSeconds, doc, operation
from swb.node.requests import PeerReply, PeerRequest, RequestId, on_request
from swb.node.stream import Stream
from swb.node.streams import StreamRequest, on_stream
from swb.protocol.view import Block, Line, Table

__all__ = [  # noqa: RUF022
    "Feature", "Node", "Searchable",
    "Event", "Origin", "folds", "keep_highest", "keep_lowest",
    "Answer", "Request", "SELF_EVIDENT", "Verb", "WaitSeconds", "doc", "operation",
    "Block", "Line", "Table",
    "PeerReply", "PeerRequest", "RequestId", "on_request",
    "Stream", "StreamRequest", "on_stream",
]  # fmt: skip
