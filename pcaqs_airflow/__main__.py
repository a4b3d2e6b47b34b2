"""The `pcaqs` process. Settings for a whole interpreter are made here, and never by the library."""

import gc
import sys

from pcaqs_airflow.cli import main


def start() -> None:
    # Imports make a million objects that never die, and each collection would visit them all.
    gc.set_threshold(200_000)
    # A worker that returns from a kernel would wait 5 ms for a thread that is importing.
    sys.setswitchinterval(5e-5)
    try:
        main(prog_name="pcaqs")
    finally:
        gc.freeze()  # Spares the last collection, at exit.


if __name__ == "__main__":
    start()
