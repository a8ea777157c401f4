"""How the slots of an epoch's one global sequence are dealt to steps and ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Steps:
    """The steps that take an epoch of `samples` slots from slot `start` to its end."""

    samples: int
    world_size: int
    batch_size: int
    drop_last: bool = False
    start: int = 0

    def __len__(self) -> int:
        whole, tail = divmod(self.samples - self.start, self.world_size * self.batch_size)
        return whole + (tail > 0 and not self.drop_last)

    def end_of(self, step: int) -> int:
        """The first slot after a step, for all ranks together. Step -1 ends at `start`."""
        stride = self.world_size * self.batch_size
        tail = (self.samples - self.start) % stride
        if step >= 0 and step == len(self) - 2 and not self.drop_last and 0 < tail < self.world_size < stride:
            # The tail cannot feed every rank, so the last two steps share what is left.
            return self.samples - (stride + tail) // 2
        return min(self.samples, self.start + (step + 1) * stride)

    def slots(self, step: int, rank: int) -> range:
        """A rank's slots in a step. Empty only where fewer slots are left than ranks."""
        first = self.end_of(step - 1)
        share, extra = divmod(self.end_of(step) - first, self.world_size)
        first += rank * share + min(rank, extra)
        return range(first, first + share + (rank < extra))
