"""The checks of `swb doctor` that concern the stored data."""

from collections.abc import Callable, Iterator
from typing import Any

from swb.features.hosts import HOW_TO_ACKNOWLEDGE, HOW_TO_MEND, StorageReport
from swb.log.database import check_sqlite
from swb.machine import backup
from swb.machine.host_checks import Check
from swb.protocol.errors import SwbError
from swb.settings import Settings


def checks(settings: Settings, ask: Callable[..., Any]) -> Iterator[Check]:
    try:
        check_sqlite()
    except SwbError as error:
        yield Check("FAIL", "sqlite", str(error))
    if failure := backup.recent_failure(settings.database):
        remedy = "Mend the replica's place or credentials, and run `swb backup --follow` again."
        yield Check("FAIL", "backup", f"Litestream has lately failed: {failure}", remedy)
    try:
        report: StorageReport = ask("GET", "/v1/storage", None, StorageReport)
    except SwbError:
        yield Check("skip", "data", "only a running agentd of this version can tell")
        return
    if report.loss:
        yield Check("FAIL", "data", report.loss, HOW_TO_ACKNOWLEDGE)
    else:
        yield Check("ok", "data", "no loss to report")
    yield from (Check("FAIL", "features", failure, HOW_TO_MEND) for failure in report.failures)
    if report.unreadable:
        yield Check("skip", "events", report.unreadable_in_words())
