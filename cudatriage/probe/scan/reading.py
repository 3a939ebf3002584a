"""Reads all of a loader's data inside the fetcher, with as many workers as the job gave it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import platform
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..data import fetcher, isolation
from ..protocol.debug_log import tolerated
from .batch_check import BatchChecker, BatchVerdict
from .draws import Draws
from .generators import Generated
from .learning import Learned

_KEPT_WHEN_FREE, _MOST_MAPPINGS = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX


def checker_for(
    loader: Any, draws: Draws | None, learned: Learned, batch_size: int
) -> BatchChecker:
    """Make the checker for a loader's batches. A stream has no `draws`."""
    dataset, collate = loader.dataset, loader.collate_fn
    if draws is not None and draws.gives_lists:
        dataset, collate = _Keys(), lambda keys: loader.collate_fn(loader.dataset[keys])
    elif loader.batch_sampler is None:
        collate = _OneSample(collate)
    return BatchChecker(
        dataset, collate, batch_size, learned.checks, learned.recipe, is_stream=draws is None
    )


class _Keys:
    """Stands in for a dataset that is asked for a whole batch at once."""

    def __getitem__(self, key: int) -> int:
        return key


class _OneSample:
    def __init__(self, convert: Any) -> None:
        self._convert = convert

    def __call__(self, samples: list[Any]) -> Any:
        return self._convert(samples[0])


class _Verdicts(Dataset[Any]):
    def __init__(self, checker: BatchChecker) -> None:
        self._checker = checker

    def __getitem__(self, task: tuple[list[Any], bool]) -> BatchVerdict:
        keys, asks_of_chance = task
        before = _random_state() if asks_of_chance else None
        verdict = self._checker.load_and_check(keys)
        verdict.drew_at_random = asks_of_chance and before != _random_state()
        return verdict


def over_dataset(
    loader: Any, checker: BatchChecker, batches: Iterable[list[Any]], asked: int
) -> Iterator[BatchVerdict]:
    """Check these batches. The first `asked` also tell whether loading drew a random number."""
    verdicts, workers = _Verdicts(checker), _workers(loader)
    _reuse_memory()
    tasks = ((keys, at < asked) for at, keys in enumerate(batches))
    if not workers:
        return map(verdicts.__getitem__, tasks)
    return iter(DataLoader(verdicts, None, sampler=tasks, collate_fn=_same, **workers))


def over_stream(loader: Any, checker: BatchChecker) -> Iterator[BatchVerdict]:
    """Check a stream's batches. Samples are numbered within their batch."""
    is_first = itertools.chain([True], itertools.repeat(False))

    def check(samples: list[Any]) -> BatchVerdict:
        verdict = checker.check(samples, list(range(len(samples))))
        with tolerated("collate a stream's first batch"):  # the verdict tells of it
            verdict.first_fields = checker.fields(samples) if next(is_first) else None
        return verdict

    if isinstance(loader.dataset, Generated):
        return map(check, loader.dataset)
    options = {"collate_fn": check, "drop_last": loader.drop_last, **_workers(loader)}
    return iter(DataLoader(loader.dataset, checker.batch_size, **options))


def _workers(loader: Any) -> dict[str, Any]:
    """The options that give our loader the job's workers. They fork, so nothing is pickled."""
    if not loader.num_workers or not fetcher.can_fork():
        return {}
    start = functools.partial(_start_worker, loader)
    return {
        "num_workers": loader.num_workers,
        "worker_init_fn": start,
        "multiprocessing_context": "fork",
    }


def _start_worker(loader: Any, worker: int) -> None:
    for descriptor, facts in isolation.open_files().items():
        isolation.reopen(descriptor, facts, may_write=True)
    object.__setattr__(get_worker_info(), "dataset", loader.dataset)  # as the job's code expects
    if loader.worker_init_fn is not None:
        loader.worker_init_fn(worker)


def _reuse_memory() -> None:
    """Have glibc keep what a batch frees. Fresh pages for a large one cost more than its checks."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MOST_MAPPINGS, 0)
        ctypes.CDLL(None).mallopt(_KEPT_WHEN_FREE, 2**29)


def _random_state() -> tuple[Any, ...]:
    numpy_random = sys.modules.get("numpy.random")
    of_numpy = numpy_random.get_state(legacy=False)["state"] if numpy_random else {}
    return torch.get_rng_state().sum().item(), hash(random.getstate()), of_numpy.get("pos")


def _same(value: Any) -> Any:
    return value
