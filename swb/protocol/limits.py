"""Sizes and durations that are part of the public contract."""

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
MIB = 1024 * 1024

BODY_BYTES = 16_384
# A 1 MiB document or result can grow sixfold when JSON escapes it.
REQUEST_BYTES = 8 * MIB
BLOB_BYTES = 4096 * MIB
# Below the 60 s after which most harnesses give up on an MCP call.
WAIT_SECONDS = 55

MAIL_LIFETIME_MS = 72 * HOUR_MS
LONGEST_MAIL_LIFETIME_MS = 14 * DAY_MS
KEEP_FINISHED_DAYS = 7
KEEP_ABANDONED_DAYS = 30
# Longer than any notice that quotes it is kept, so that a host which was away erases those too.
KEEP_DELETED_DAYS = 60
