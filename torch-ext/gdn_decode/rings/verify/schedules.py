"""The verifying kernel's variants."""

from ..schedule import RingVariant, rule_of_thumb

FULL_READS = RingVariant("verify", rule_of_thumb)
HALF_READS = RingVariant("verify, half reads", rule_of_thumb)
