"""How a cause shows."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_args

from h2scope.events import EndKind, Sender
from h2scope.state.observations import Failed
from h2scope.wire import codes

Subject = TypeVar("Subject")
_LOOKS = {
    "rst_stream": "RST_STREAM",
    "end_stream": "END_STREAM without trailers",
    "goaway": "a refusal",
    "cut": "a closed connection",
}


@dataclass(frozen=True, eq=False)
class Sign(Generic[Subject]):
    """A test of one kind of observation. `texts` are the error texts that it looks for, and `product` their sender."""

    sees: type[Subject]
    check: Callable[[Subject], object]
    texts: Sequence[str] = ()
    product: str = ""
    # For the manual: how it shows on the wire.
    looks: str = ""

    def __call__(self, subject: Any) -> bool:
        return isinstance(subject, self.sees) and bool(self.check(subject))

    def words_matched(self, subject: Any) -> int:
        """The length of the longest of its texts that the subject's message holds."""
        return max((len(text) for text in self.texts if pattern_of([text]).search(subject.message)), default=0)


def pattern_of(texts: Sequence[str]) -> re.Pattern[str]:
    """`…` stands for a few words."""
    return re.compile("|".join(re.escape(text).replace("…", ".{0,80}") for text in texts), re.IGNORECASE)


def ends(
    *hows: EndKind,
    by: Sender | None = None,
    status: Sequence[str] = (),
    code: str = "",
    http: Collection[int] = (),
    saying: Sequence[str] = (),
    after_goaway: str | None = None,
    product: str = "",
    also: Callable[[Failed], object] = bool,
) -> Sign[Failed]:
    """A call failed in all the ways given. It is `saying` a text that its message holds.

    `after_goaway` is a part of the debug text of a GOAWAY that the upstream had sent, or "" for any GOAWAY.
    """
    named = (
        (hows, get_args(EndKind)),
        ([by], get_args(Sender)),
        (status, codes.STATUS_NAMES),
        ([code], codes.ERROR_NAMES),
    )
    unknown = [name for names, known in named for name in names if name and name not in known]
    if unknown or isinstance(saying, str):
        raise ValueError(f"a sign names {unknown or 'one text in place of a list'}, which cannot be")
    words = pattern_of(saying)

    def check(call: Failed) -> object:
        ending, goaway = call.ending, call.link.upstream.goaway
        return (
            (not hows or ending.how in hows)
            and by in (None, ending.by)
            and (not status or codes.status_name(ending.status) in status)
            and (not code or ending.code == codes.ERROR_NAMES.index(code))
            and (not http or ending.http_status in http)
            and product in ("", call.link.product)
            and words.search(ending.message)
            and (after_goaway is None or (goaway and after_goaway in goaway.debug))
            and also(call)
        )

    looks = [
        " or ".join(_LOOKS[how] for how in hows if how in _LOOKS),
        code,
        " or ".join(status),
        " or ".join(f"HTTP {number}" for number in http),
        " or ".join(f"`{text}`" for text in saying),
        "" if after_goaway is None else "after GOAWAY" + (after_goaway and f" `{after_goaway}`"),
        "from the client" if by == "client" else "",
    ]
    return Sign(Failed, check, saying, product, " ".join(filter(None, looks)))


def said(*texts: str) -> Sign[Failed]:
    return ends(saying=texts)
