"""The compact encoding, which sends frames over a slow line in few bytes. It does no I/O.

A peer and our relay agree on it when they connect. Each end has a `Sender` and a `Receiver`, and
the roles above them see the same frames as without it. docs/protocol.md describes it.
"""
