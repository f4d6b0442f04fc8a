"""Holds an unscheduled collective back until every rank has asked for it.

The ranks count themselves in the process group's key-value store, which unlike a collective can be
left again. So a rank that asks alone gets an error, and the others never notice.
"""

import math
import time

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from ottava._torch.process_groups import Backend

# The others may be waiting in a collective, whose timeout must not come first.
_SHARE_OF_TIMEOUT = 0.25
_MET, _ABANDONED = "met", "abandoned"


class Rendezvous:
    """A meeting point. All ranks make it at the same step, under a name new to the group."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, name: str) -> None:
        self._group, self._device, self._name = group, device, name
        self._backend = Backend(group, device)
        # Gloo also counts sends, so only the numbers from a common point on agree between ranks.
        self._start = self._backend.operation_count()

    def all_ask(self, request: str, longest_wait: float = math.inf) -> bool:
        """Whether every rank makes this same request as its next collective. All that do agree."""
        group = self._group
        if group.size() == 1 or self._start is None:
            return True
        position = (self._backend.operation_count() or 0) - self._start
        prefix = f"ottava/{dist.get_global_rank(group, 0)}/{self._name}/{position}/{request}"
        # A host runs ahead of its GPU, and the wait must not include the collectives before this.
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        patience = _SHARE_OF_TIMEOUT * self._backend.timeout_seconds()
        store = PrefixStore(prefix, group.get_group_store())
        return _meet(store, group.size(), min(patience, longest_wait))


def _meet(store: Store, ranks: int, patience: float) -> bool:
    attempt = 0
    while _outcome(store, attempt) == _ABANDONED:
        attempt += 1
    if store.add(f"{attempt}/count", 1) == ranks:
        return _decide(store, attempt, _MET)
    deadline, pause = time.monotonic() + patience, 0.001
    while _outcome(store, attempt) is None and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return _decide(store, attempt, _ABANDONED)


def _outcome(store: Store, attempt: int) -> str | None:
    key = f"{attempt}/outcome"
    return store.get(key).decode() if store.check([key]) else None


def _decide(store: Store, attempt: int, outcome: str) -> bool:
    """The first proposal stands, also if the last rank arrives just as another gives up."""
    return store.compare_set(f"{attempt}/outcome", "", outcome).decode() == _MET
