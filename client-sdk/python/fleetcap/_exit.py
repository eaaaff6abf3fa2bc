"""Hands permits back when a process exits."""

import atexit
import multiprocessing.util
import threading

from . import _native, _threads

# After multiprocessing has joined the process's own children.
_LAST = -1_000


def register() -> None:
    atexit.register(_exit)
    _register_with_multiprocessing(None)
    # A child of multiprocessing skips atexit, and forgets its parent's finalizers.
    multiprocessing.util.register_after_fork(_native, _register_with_multiprocessing)


def _register_with_multiprocessing(_: object) -> None:
    multiprocessing.util.Finalize(None, _exit_after_other_threads, exitpriority=_LAST)


def _exit_after_other_threads() -> None:
    """Some versions of Python run a child's finalizers before they wait for its threads, which may have calls to make."""

    def others() -> list[threading.Thread]:
        running = (thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon)
        return [thread for thread in running if thread is not threading.current_thread()]

    def wait_and_exit() -> None:
        while threads := others():
            threads[0].join()
        _exit()

    if others():
        threading.Thread(target=wait_and_exit, name="fleetcap-exit").start()
    else:
        _exit()


def _exit() -> None:
    _native.exit()
    _threads.write_logs()
