"""A bound on trial decryptions, so that no capture makes the searching outgrow the reading."""

# The unit is one try of a short record, which takes some tens of microseconds.
_MOST = 200_000
_A_SECOND = 2_000
_BYTES_A_UNIT = 8192


class Effort:
    def __init__(self) -> None:
        self._left = float(_MOST)
        self._earned_until = 0.0

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    def earn(self, now: float) -> None:
        self._left = min(_MOST, self._left + max(0.0, now - self._earned_until) * _A_SECOND)
        self._earned_until = max(now, self._earned_until)

    def allows(self, record_size: int) -> bool:
        """Whether one more try may be made, which is then counted."""
        if self.is_spent:
            return False
        self._left -= 1 + record_size / _BYTES_A_UNIT
        return True
