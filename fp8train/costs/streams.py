"""A clock for a device's two streams: one runs kernels, and one collectives."""

from collections.abc import Hashable


class Streams:
    """Collectives run one after another, and slow the kernels beside them to `share` of their rate.

    >>> streams = Streams(share=0.5)
    >>> streams.start("gather", 4)
    >>> streams.compute(1)
    >>> streams.wait("gather")
    >>> streams.seconds, streams.exposed
    (4.0, 2.0)
    """

    def __init__(self, share: float) -> None:
        self.seconds = self.exposed = 0.0  # so far: in all, and with only a collective running
        self._share, self._busy_until = share, 0.0
        self._ends: dict[Hashable, float] = {}

    def compute(self, seconds: float) -> None:
        """Run a kernel that would take so long alone."""
        beside = min(max(self._busy_until - self.seconds, 0), seconds / self._share)
        self.seconds += seconds + beside * (1 - self._share)

    def start(self, collective: Hashable, seconds: float) -> None:
        self._ends[collective] = self._busy_until = max(self._busy_until, self.seconds) + seconds

    def wait(self, collective: Hashable | None = None) -> None:
        """Wait for that collective, if it has been started; or with None, for all."""
        end = self._busy_until if collective is None else self._ends.get(collective, 0)
        self.exposed += max(end - self.seconds, 0)
        self.seconds = max(end, self.seconds)
