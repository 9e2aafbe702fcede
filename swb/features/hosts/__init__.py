"""Inviting, joining, listing and removing hosts."""

from swb.features.hosts.feature import Hosts
from swb.features.hosts.shapes import HostList, HostRow, Join, ListHosts, MakeInvite, RemoveHost

__all__ = ["HostList", "HostRow", "Hosts", "Join", "ListHosts", "MakeInvite", "RemoveHost"]
