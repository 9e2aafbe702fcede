"""Rooms: a post is mail to every member, and wakes only those whom it mentions."""

from swb.features.rooms.feature import Rooms
from swb.features.rooms.register import Room, RoomRegister
from swb.node.feature import Feature

FEATURES: list[type[Feature]] = [RoomRegister, Rooms]

__all__ = ["FEATURES", "Room", "RoomRegister", "Rooms"]
