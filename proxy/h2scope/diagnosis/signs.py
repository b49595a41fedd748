"""How a cause shows."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_args

from h2scope.events import EndKind, Sender
from h2scope.state.observations import Failed
from h2scope.wire import codes

Subject = TypeVar("Subject")


@dataclass(frozen=True, eq=False)
class Sign(Generic[Subject]):
    """A test of one kind of observation. `texts` are the error texts that it looks for, and `product` their sender."""

    sees: type[Subject]
    check: Callable[[Subject], object]
    texts: Sequence[str] = ()
    product: str = ""

    def __call__(self, subject: Any) -> bool:
        return isinstance(subject, self.sees) and bool(self.check(subject))


def ends(
    *hows: EndKind,
    by: Sender | None = None,
    status: Sequence[str] = (),
    code: str = "",
    http: Collection[int] = (),
    saying: Sequence[str] = (),
    product: str = "",
    also: Callable[[Failed], object] = bool,
) -> Sign[Failed]:
    """A call failed in all the ways given. It is `saying` a text that its message holds; `…` stands for a few words."""
    named = (
        (hows, get_args(EndKind)),
        ([by], get_args(Sender)),
        (status, codes.STATUS_NAMES),
        ([code], codes.ERROR_NAMES),
    )
    unknown = [name for names, known in named for name in names if name and name not in known]
    if unknown or isinstance(saying, str):
        raise ValueError(f"a sign names {unknown or 'one text in place of a list'}, which cannot be")
    words = re.compile("|".join(re.escape(text).replace("…", ".{0,40}") for text in saying), re.IGNORECASE)

    def check(call: Failed) -> object:
        ending = call.ending
        return (
            (not hows or ending.how in hows)
            and by in (None, ending.by)
            and (not status or codes.status_name(ending.status) in status)
            and (not code or ending.code == codes.ERROR_NAMES.index(code))
            and (not http or ending.http_status in http)
            and product in ("", call.link.product)
            and words.search(ending.message)
            and also(call)
        )

    return Sign(Failed, check, saying, product)


def said(*texts: str) -> Sign[Failed]:
    return ends(saying=texts)
