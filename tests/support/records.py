"""Every operation's record, and the example's, for the tests that hold for all of them."""

from gdn_patch.measure import ops
from gdn_patch.measure.delta_rule.record import DeltaRuleOperation
from support import example_op

RECORDS = [*ops.records(), example_op.RECORD]
DELTA_RULE = [record for record in RECORDS if isinstance(record, DeltaRuleOperation)]
VARIANTS = {variant.name: (record, variant) for record in RECORDS for variant in record.variants}
