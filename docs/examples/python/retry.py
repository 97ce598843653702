"""Which failed calls are worth making again."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

import grpc

T = TypeVar("T")

PAUSE_SECONDS = 0.5


def is_retriable(error: grpc.RpcError) -> bool:
    """The broker says so in a trailer. An error without one comes from the transport."""
    for trailer in error.trailing_metadata() or ():
        if trailer.key == "anabranch-retriable":
            return str(trailer.value) == "true"
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


def retry(call: Callable[[], T]) -> T:
    """Calls until it succeeds, or fails in a way that a retry cannot help."""
    while True:
        try:
            return call()
        except grpc.RpcError as error:
            if not is_retriable(error):
                raise
            print(f"retrying: {error.details()}", file=sys.stderr)
            time.sleep(PAUSE_SECONDS)
