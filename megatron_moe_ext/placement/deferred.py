"""The manager that training feeds: one rank plans, and the step does not wait for it.

Equal input gives an equal plan, so the other ranks only note that a plan is due, and make it if
somebody reads it. Each plan starts from the one before. So that no rank falls further behind, all
get the first rank's plan just before the next one is due.
"""

import hashlib
import threading
import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.placement.table import all_rows

# A plan under the digest of its input. A rank whose program gave it other input finds no match.
Plans = dict[bytes, Placement]


class DeferredManager(PlacementManager):
    """A `PlacementManager` whose public members first finish the plan that `feed` has left."""

    _fed = 0  # Unlike `_steps`, it is the same on all ranks whatever their programs call.
    _due: tuple[np.ndarray, Placement] | None = None  # The counts and the previous placement.
    _latest: Plans | None = None
    _thread: threading.Thread | None = None

    def feed(
        self, counts: ArrayLike, plans: bool, broadcast: Callable[[Plans | None], Plans | None]
    ) -> None:
        """`update` without its wait. Collective: `broadcast` sends from the rank that `plans`."""
        self._fed += 1
        if self._fed % self._interval == 0:
            self.wait()
            self._latest = broadcast(self._latest if plans else None)
        if not self._add(counts):
            return
        self._settle()
        self._due = self.counts(reset=True), self._placement
        if self._tables is not None:  # Views of them are read without a call that could wait.
            self._settle()
        elif plans:
            # Python joins it at exit. If it raises, Python prints why, and `_settle` tries again.
            self._thread = threading.Thread(target=self._finish, name="placement", daemon=False)
            self._thread.start()

    def wait(self) -> None:
        """Return once nothing is being planned or written."""
        if (thread := self._thread) is not None:
            thread.join()
            self._thread = None

    @property
    def placement(self) -> Placement:
        self._settle()
        return super().placement

    def update(self, counts: ArrayLike) -> bool:
        self._settle()
        return super().update(counts)

    def adopt(self, placement: Placement, *, reset_counts: bool = True) -> None:
        self._settle()
        super().adopt(placement, reset_counts=reset_counts)

    def _settle(self) -> None:
        self.wait()
        try:
            self._finish()
        finally:
            self._due = None

    def _finish(self) -> None:
        if self._due is None:
            return
        counts, previous = self._due
        digest = hashlib.sha256(counts.tobytes() + all_rows(previous).tobytes()).digest()
        plan = (self._latest or {}).get(digest) or self._plan(counts, previous)
        self._latest = {digest: plan}
        self._replace(plan, counts)
        self._due = None
        try:
            self._write()
        except MoeExtError as error:  # Training goes on. Whoever reads `placement` gets the error.
            warnings.warn(f"{error} The file keeps its old plan.", MoeExtWarning, stacklevel=1)
