"""The session behind `guard()`: raises in place of a bad kernel, and writes no record."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

from ..checks.checker import Policy
from ..checks.violation import Call, Violation
from ..context.stack import LiveFrames
from ..explain.investigation import Investigation, investigate
from ..installation import installation
from ..protocol.settings import Settings
from .policies import RaisePolicy
from .session import JobProcess, Session

Function = TypeVar("Function", bound=Callable[..., Any])


class Guard(Session):
    """A context manager and a decorator. Threads can share one."""

    tracing, may_compile = "light", True

    def __init__(self, capsules: str | None) -> None:
        super().__init__(JobProcess(Settings(capsules or ""), lambda record: None))

    def start(self) -> None:
        installation.open_guard(self)

    def policy_for(self, call: Call, stack: LiveFrames) -> Policy:
        return RaisePolicy(_investigate, host_errors=True)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *error: object) -> None:
        installation.close_guard(self)

    def __call__(self, function: Function) -> Function:
        # A coroutine's or a generator's body runs after the call has returned.
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with self:
                return (yield from function(*args, **kwargs))

        async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
            items = function(*args, **kwargs)
            with self:
                try:
                    async for item in items:
                        yield item
                finally:
                    await items.aclose()

        kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isgeneratorfunction, generator),
            (inspect.isasyncgenfunction, stream),
        ]
        wrapper = next((wrapper for is_kind, wrapper in kinds if is_kind(function)), plain)
        return cast(Function, functools.wraps(function)(wrapper))


def _investigate(violation: Violation) -> Investigation:
    """Saves the capsule in the folder of the innermost guard that names one."""
    folders = (guard.process.settings.run_dir for guard in installation.guards[::-1])
    capsules = next(filter(None, folders), None)
    # Steps taken before the guard opened were not counted.
    violation.site.step = violation.site.step or None
    return investigate(violation, installation.history, installation.note, capsules).find_source()
