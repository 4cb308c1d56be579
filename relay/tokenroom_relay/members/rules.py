"""Says what a member may be, send and receive. The shared token may do everything."""

from tokenroom_protocol.errors import ForbiddenError
from tokenroom_protocol.frames import ROLES, Frame, Role, Type
from tokenroom_protocol.members import Rights
from tokenroom_relay.members.member_list import Member

_QUESTIONS = {Type.CLUSTER_REQUEST, Type.CLUSTER_MODELS_REQUEST, Type.CLUSTER_CANCEL}
_ANSWERS = {Type.CLUSTER_RESPONSE, Type.CLUSTER_MODELS, Type.CLUSTER_CHUNK}
_COMMANDS = {Type.PROVISION_MODEL, Type.UNLOAD_MODEL, Type.REMOVE_MODEL}
NEEDS_REPLY_ADDRESS = _QUESTIONS | _COMMANDS | {Type.REQUEST, Type.MODELS_REQUEST}
"""Without a `from`, the reply to these would be a broadcast, which no member gets."""

# By field, and not by the message that we would read: an older box may read another.
_BRIDGES_FIELDS = {
    Type.CLUSTER_REQUEST: ("copyFor",),
    Type.RESPONSE: ("cancel", "term"),
    Type.MODELS_REQUEST: ("term", "refusal", "step", "recallFor"),
}
_DISPATCH_FIELDS = ("job", "term", "done")


def check_role(member: Member, role: str) -> None:
    if role == Role.BRIDGES and member.rights is not Rights.BRIDGE:
        raise _no_bridge(member)
    if role == Role.BOXES and member.rights is Rights.ASK:
        raise _only_asks(member)


def check_frame(member: Member, frame: Frame) -> None:
    """Raise ForbiddenError unless the member may send the frame."""
    if member.rights is Rights.BRIDGE:
        return
    if member.rights is Rights.ASK and not (
        frame.type in _QUESTIONS and frame.to in (None, Role.BRIDGES)
    ):
        raise _only_asks(member)
    payload = frame.payload
    is_dispatch = frame.type is Type.REQUEST and any(map(payload.get, _DISPATCH_FIELDS))
    has_field = any(name in payload for name in _BRIDGES_FIELDS.get(frame.type, ()))
    if frame.type in _ANSWERS or is_dispatch or has_field:
        raise _no_bridge(member)


def may_receive(member: Member, instance_id: str | None, frame: Frame) -> bool:
    """Return whether a frame goes to a member. `instance_id` is that of its box, if it is one."""
    if member.rights is Rights.BRIDGE:
        return True
    if frame.to is not None and frame.to not in ROLES:
        return member.rights is Rights.SERVE or frame.type in _ANSWERS
    if frame.type is Type.CLUSTER_MODELS:
        return frame.to == Role.CLIENTS  # a new bridge announces itself
    if member.rights is Rights.ASK:
        return False
    if frame.type is Type.REQUEST:
        target = frame.payload.get("targetInstance")
        return instance_id is not None and (not target or target == instance_id)
    is_about_boxes = frame.type in (Type.MODELS_REQUEST, Type.MODELS) or frame.type in _COMMANDS
    return is_about_boxes or frame.is_weights or frame.is_about_sleep


def _only_asks(member: Member) -> ForbiddenError:
    return ForbiddenError(
        f"The member {member.name!r} may only ask and list models. "
        "For more, the operator must invite it without --ask-only."
    )


def _no_bridge(member: Member) -> ForbiddenError:
    return ForbiddenError(
        f"The member {member.name!r} may not act as a bridge. "
        "For that, the operator must invite it with --bridge."
    )
