"""The operators that cast a rank's part of a weight. They only write to their arguments."""

from ottava._ops.fake import register_without_result

register_without_result("ottava::propose_scales", "ottava::cast_shard")
