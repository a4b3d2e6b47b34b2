"""Work done in forked children, which start at once because the parent has imported everything."""

import multiprocessing
import traceback
from contextlib import contextmanager

PATIENCE_SECONDS = 180

_FORK = multiprocessing.get_context("fork")


class ChildFailedError(AssertionError):
    """A child raised, hung or died unasked."""


@contextmanager
def child(function):
    """Run `function(send)` in a child, and give the process and a function that receives."""
    receiver, sender = _FORK.Pipe(duplex=False)

    def body():
        try:
            function(sender.send)
        except Exception:
            sender.send(ChildFailedError(traceback.format_exc()))

    def receive():
        if not receiver.poll(PATIENCE_SECONDS):
            raise ChildFailedError("The child hangs.")
        message = receiver.recv()
        if isinstance(message, ChildFailedError):
            raise message
        return message

    process = _FORK.Process(target=body)
    process.start()
    sender.close()
    try:
        yield process, receive
    finally:
        process.kill()
        process.join()
        receiver.close()


def in_child(function, *arguments):
    """The result of a call that starts threads or connections, which no later fork may inherit."""
    with child(lambda send: send(function(*arguments))) as (_, receive):
        return receive()
