"""How a call ended, as the native code numbers it. After all but the first, the permit lingers."""

COMPLETED, FAILED, CANCELLED, TIMED_OUT, PAST_DEADLINE, LEASE_LOST = range(6)


def of_error(error: BaseException) -> int:
    return FAILED if isinstance(error, Exception) else CANCELLED


def abort_reason(ending: int) -> str:
    return "lease_lost" if ending == LEASE_LOST else "timed_out"
