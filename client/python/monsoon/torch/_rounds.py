"""What the workers of a sync job do after a round, as a function of what each has said in it.

Whatever a worker waits for, it attends every round, and says why in its Slot. All who see a whole
round see the same slots, so they decide alike with no further word. A worker that misses a decision
is left with an older version, and is given the state of one that did not.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

# A lost task's tickets are no-ops for a few rounds, even if its replacement is there at once.
PATIENT_ROUNDS = 8


class Want(enum.IntEnum):
    GRADIENT = 0  # the mean of the workers' gradients
    GATHER = 1
    BATCH = 2  # to begin a pass, or it has no batch in the one at hand
    JOIN = 3  # to take part in the next step, with its own data
    LOOK = 4  # only a copy of the job's state


class Stage(enum.IntEnum):
    """Where a worker gathers. The lowest goes first."""

    GOING_ON = 0
    IN_BATCH = 1
    BETWEEN_PASSES = 2


class Slot(NamedTuple):
    round: int
    want: int
    is_new: bool  # it lacks the job's state, or has it ahead of its script
    version: int  # counts the decisions that changed that state
    steps: int = 0
    checksum: int | None = None  # of the weights, where they have to be the same
    loads: int = 0
    has_edited: bool = False
    joined: int = 0  # the version at which it last was new
    is_junior: bool = False  # it has yet to take part in a step since then
    has_stored: bool = False  # its state is on the servers, as of this round
    is_fresh: bool = True  # its step has not needed the others yet, so a newcomer could still join
    members: int = 0  # a bit for each rank that is dealt batches
    misses: int = 0  # the rounds in which it has seen a member absent
    job_pass: tuple[int, bool] = (0, False)  # the latest that has begun, and whether it is open
    own_pass: int = 0  # 0 outside one
    has_learned: bool = False  # in that pass
    deals: int = 0  # the places that it has taken since the last decision
    batches: int = 0  # in those deals, each of which has one for each member of a group
    size: int | None = None  # of the pass
    first_place: int = 0
    gradients: bytes = b""  # if it has pushed any: their kinds, and then how many members gave them
    buffers: int = 0  # a bit for each tensor of theirs that it has pushed
    numbers: Any = None
    marks: Any = None
    stage: int = 0
    gathers: tuple[int, int] = (0, 0)
    data: bytes = b""


class Act(enum.Enum):
    RESTORE = enum.auto()  # nobody has the state, so all take the servers' copy
    WITHDRAW = enum.auto()  # these ranks have pushed what comes of an old state
    WAIT = enum.auto()  # for these absent members
    COPY = enum.auto()  # the source's state to these
    AVERAGE = enum.auto()
    GATHER = enum.auto()
    DEAL = enum.auto()  # begin a pass, share out the rest of it, or end it


class Plan(NamedTuple):
    act: Act
    ranks: list[int]
    source: int = 0


def _next_group(slots: Mapping[int, Slot], active: Mapping[int, Slot]) -> Plan:
    """Who goes on. A worker that gathers between passes waits for those that still train."""

    def wanting(want: Want, among: Mapping[int, Slot] = slots) -> list[int]:
        return [rank for rank, slot in among.items() if slot.want == want]

    gathering = wanting(Want.GATHER)
    stage = min((slots[rank].stage for rank in gathering), default=None)
    gather = Plan(Act.GATHER, [rank for rank in gathering if slots[rank].stage == stage])
    if stage == Stage.GOING_ON:
        return gather
    if ranks := wanting(Want.GRADIENT, active):
        return Plan(Act.AVERAGE, ranks)
    if stage != Stage.IN_BATCH and (ranks := wanting(Want.BATCH)):
        lowest = min(slots[rank].own_pass for rank in ranks)
        return Plan(Act.DEAL, [rank for rank in ranks if slots[rank].own_pass == lowest])
    return gather


def decide(slots: Mapping[int, Slot]) -> Plan:
    current = {rank: slot for rank, slot in slots.items() if not slot.is_new}
    if not current:
        return Plan(Act.RESTORE, list(slots))
    version = max(slot.version for slot in current.values())
    active = {rank: slot for rank, slot in current.items() if slot.version == version}
    if late := [
        rank
        for rank, slot in slots.items()
        if (slot.gradients or slot.buffers) and rank not in active
    ]:
        return Plan(Act.WITHDRAW, late)

    plan = _next_group(slots, active)

    def authority(rank: int) -> tuple[Any, ...]:
        slot = active[rank]
        own = slot.has_edited, slot.loads
        return rank in plan.ranks, slot.steps, not slot.is_junior, own, -slot.joined, -rank

    source = max(active, key=authority)
    lead = slots[source]
    number, is_open = lead.job_pass
    is_in_step = plan.act == Act.AVERAGE or (
        lead.want == Want.GATHER and lead.stage < Stage.BETWEEN_PASSES
    )
    has_room = lead.is_fresh or not is_in_step

    absent = [
        r for r in range(lead.members.bit_length()) if lead.members >> r & 1 and r not in slots
    ]
    if absent and has_room and min(slot.misses for slot in active.values()) < PATIENT_ROUNDS:
        return Plan(Act.WAIT, absent)

    def needs_state(rank: int, slot: Slot) -> bool:
        is_past = slot.want == Want.BATCH and slot.own_pass < number + (not is_open)
        if slot.want == Want.LOOK or is_past:
            return True
        if rank in active:
            compares = rank in plan.ranks and None not in (slot.checksum, lead.checksum)
            return compares and (slot.checksum, slot.loads) != (lead.checksum, lead.loads)
        is_awaited = (
            slot.want == Want.BATCH and slot.own_pass == number and lead.members >> rank & 1
        )
        return rank in plan.ranks or (has_room and bool(is_awaited or slot.want == Want.JOIN))

    if needy := [
        rank for rank, slot in slots.items() if rank != source and needs_state(rank, slot)
    ]:
        return Plan(Act.COPY, needy, source)
    return plan._replace(source=source)
