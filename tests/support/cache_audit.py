"""Checks, on a real vLLM's cache manager, that each call that we skip would have done nothing."""

from collections import Counter


def audit(manager):
    """From now on. Gives the counts of calls: "made" and "skipped"."""
    ours, groups, counts, made = manager.allocate_slots, manager.coordinator, Counter(), []
    count_blocks = groups.get_num_blocks_to_allocate

    def state():
        owners = manager.block_pool, *groups.single_type_managers
        return repr([vars(owner) for owner in owners])

    def allocate_slots(*arguments, **named):
        made.clear()
        blocks = ours(*arguments, **named)
        counts["made" if made else "skipped"] += 1
        if not made:
            before = state()
            assert type(manager).allocate_slots(manager, *arguments, **named) is blocks
            assert state() == before
        return blocks

    groups.get_num_blocks_to_allocate = lambda **x: made.append(1) or count_blocks(**x)
    manager.allocate_slots = allocate_slots
    return counts
