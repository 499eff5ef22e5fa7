"""The clock that stamps files. It lags the wall clock by up to a tick."""

import time

_CLOCK_REALTIME_COARSE = 5


def of_files() -> int:
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def await_passing(moment: int) -> None:
    """Until any change gets a later time than that, unless the clock has been set back."""
    while 0 <= moment - of_files() < 10**8:
        time.sleep(0.0005)
