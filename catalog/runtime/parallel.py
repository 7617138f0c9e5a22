"""The interface for parallel maps, and lazy per-process initialisation for their workers."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol


class Mapper(Protocol):
    """A parallel `map` over threads or processes."""

    def __call__[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], /
    ) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, in order and in bounded memory.

        Calls may be retried, and `function` and `items` must be picklable.
        """


class Lazy[Value]:
    """A picklable handle to an unpicklable value, such as an ONNX session.

    Each process calls `factory(*args, **kwargs)` once, on first use.
    """

    def __init__(self, factory: Callable[..., Value], *args: Any, **kwargs: Any) -> None:
        self._factory, self._lock = partial(factory, *args, **kwargs), threading.Lock()
        self._cache: list[Value] = []

    @property
    def value(self) -> Value:
        with self._lock:
            self._cache = self._cache or [self._factory()]
        return self._cache[0]

    def set_value(self, value: Value) -> None:
        """Use the existing `value` in this process instead of calling the factory."""
        self._cache = [value]

    def __call__(self: "Lazy[Any]", *args: Any) -> Any:
        return self.value(*args)

    def __reduce__(self) -> tuple:
        return Lazy, (self._factory,)
