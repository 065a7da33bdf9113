"""The program of a worker process. It answers the calls of `body.workers` until the gateway ends."""

import copyreg
import pickle
import sys
from contextlib import suppress
from typing import Any, BinaryIO

from roundhouse.gateway.errors import GatewayError


def _reduce_error(error: GatewayError) -> tuple[Any, ...]:
    """Tell pickle how to rebuild the error. By default, it would pass only the message."""
    return GatewayError, (error.status, error.code, error.message), vars(error)


def _answer_call(calls: BinaryIO, results: BinaryIO) -> None:
    """Read a function and its arguments, and write its result or its GatewayError."""
    function, arguments = pickle.load(calls)
    try:
        result = function(*arguments)
    except GatewayError as error:
        pickle.dump(error, results, pickle.HIGHEST_PROTOCOL)
    else:
        pickle.dump(result, results, pickle.HIGHEST_PROTOCOL)
    results.flush()


def main() -> None:
    copyreg.pickle(GatewayError, _reduce_error)
    # Under PYTHONUNBUFFERED, sys.stdout.buffer may write only a part of what it is given.
    with (
        suppress(EOFError, BrokenPipeError, pickle.UnpicklingError),
        open(sys.stdout.fileno(), "wb", closefd=False) as results,
    ):
        while True:
            _answer_call(sys.stdin.buffer, results)


if __name__ == "__main__":
    main()
