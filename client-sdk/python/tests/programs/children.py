"""children.py METHOD: calls the vendor from children of multiprocessing, while the parent does too."""

import multiprocessing
import sys
import threading
import time

import app


def work():
    for _ in range(5):
        app.call()
    # It calls after the child's own function has returned.
    threading.Thread(target=lambda: (time.sleep(0.2), app.call())).start()


if __name__ == "__main__":
    children = [multiprocessing.get_context(sys.argv[1]).Process(target=work) for _ in range(3)]
    for child in children:
        child.start()
    for _ in range(5):
        app.call()
    for child in children:
        child.join()
        assert child.exitcode == 0
