"""What a capture does not show, counted while it is read, and put into words."""

from collections import Counter

from h2scope.capture.blindness import NOTES, Blindness
from h2scope.state.units import counted

TOO_MANY_CONNECTIONS = "Too many connections were open at once; the quietest ({}) were not followed."
TOO_MANY_SERVERS = "The capture has too many servers; some packets ({}) were skipped. Choose with --port."
SHORT_OF_MEMORY = "Memory ran short; the busiest connections ({}) were not followed to their end."
CLOCK_STEPS = "The capture's clock steps back or far ahead ({} in all), so the order of events across a step is unsure."
SWEPT_LESS = "It has few packets for its many connections, so silent calls were checked less often."
HELD_BACK = "A `{}` finding was held back, since what would disprove it may be among what the capture could not read."
_MOST_LINK_TYPES = 8


class Shortfalls:
    def __init__(self) -> None:
        self.hidden: Counter[Blindness] = Counter()
        # By a sentence, which can have a place for its count.
        self.troubles: Counter[str] = Counter()
        # Packets of a link type that is not known.
        self.unreadable = 0
        self._unknown_links: Counter[int] = Counter()

    def skip_link(self, link_type: int) -> None:
        self.unreadable += 1
        if len(self._unknown_links) < _MOST_LINK_TYPES or link_type in self._unknown_links:
            self._unknown_links[link_type] += 1

    def notes(self, connections: int, damaged_times: int) -> dict[object, str]:
        """By topic, which stays the same while a note's counts grow."""
        notes: dict[object, str] = {
            why: f"{count:,} of {counted(connections, 'connection')} {NOTES[why]}" for why, count in self.hidden.items()
        }
        for link, count in self._unknown_links.items():
            notes[link] = f"Skipped {counted(count, 'packet')} of link type {link}, which h2scope cannot read."
        for text, count in self.troubles.items():
            notes[text] = text.format(f"{count:,}")
        if damaged_times:
            notes["times"] = f"Took the time of {counted(damaged_times, 'packet')} for damaged, and did not use it."
        return notes
