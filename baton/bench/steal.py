"""The CPU time that a virtual machine's host gives to others, which slows servers and breaks up their streams."""

from pathlib import Path

NOTABLE = 0.03
_LEAST_TICKS = 100  # in a shorter run, one tick would be notable


class Steal:
    """Measures steal time since its construction. Only Linux reports steal time."""

    def __init__(self, stat: Path = Path("/proc/stat")) -> None:
        self._stat = stat
        self._before = self._ticks()

    def _ticks(self) -> list[int]:
        """Of all CPUs: user, nice, system, idle, iowait, irq, softirq and steal."""
        return list(map(int, self._stat.read_text().split()[1:9])) if self._stat.exists() else [0]

    def notes(self) -> list[str]:
        spent = [now - before for now, before in zip(self._ticks(), self._before, strict=True)]
        share = spent[-1] / max(sum(spent), _LEAST_TICKS)
        return [f"The host took {share:.0%} of this machine's CPU time during a round."] if share > NOTABLE else []
