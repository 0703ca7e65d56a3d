"""Keeping what finds paid work again until its result is safely in the user's hands."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_DELIVERY: ContextVar[ExitStack | None] = ContextVar("delivery", default=None)


@contextmanager
def delivering() -> Iterator[None]:
    """Paid work that ends inside this block counts as cut short unless the block ends well too.

    So a crash between a result and its writing out costs nothing: a repeat fetches it again.
    """
    with ExitStack() as delivery:
        delivery.callback(_DELIVERY.reset, _DELIVERY.set(delivery))
        yield


@contextmanager
def until_delivered(keeper: AbstractContextManager[T]) -> Iterator[T]:
    """``keeper``, whose exit after a success waits for the end of any ``delivering`` block."""
    with ExitStack() as stack:
        yield stack.enter_context(keeper)
        if (delivery := _DELIVERY.get()) is not None:
            delivery.push(stack.pop_all())
