"""Which listeners' loads may be added up.

Two proxies on one path see the same calls, and two healthy logs seldom show whether they lie on one. So loads are
added only where the listeners are known to stand side by side.
"""

from dataclasses import dataclass, field

from h2scope.explain.paths import Layout, are_replicas, dials
from h2scope.explain.witnesses import Vantage

_LONGEST_PATH = 8


@dataclass(eq=False)
class Post:
    """One listener, as all the copies of its log have it."""

    copies: list[Vantage]
    # Those whose calls come to it.
    ahead: set["Post"] = field(default_factory=set)
    behind: set["Post"] = field(default_factory=set)
    # How many others a call has passed on its way here.
    depth: int = 0
    is_confused: bool = False

    @property
    def vantage(self) -> Vantage:
        return self.copies[0]


def posts_of(vantages: list[Vantage], layout: Layout) -> list[Post]:
    doubted = layout.confused.union(*((hop.front, hop.back) for hop in layout.hops if hop.doubt))
    posts: dict[Vantage, Post] = {}
    by_listener: dict[str, list[Post]] = {}
    for vantage in vantages:
        namesakes = by_listener.setdefault(vantage.listener, [])
        post = next((post for post in namesakes if _is_a_copy(post.vantage, vantage)), None)
        if post is None:
            namesakes.append(post := Post([]))
        post.copies.append(vantage)
        post.is_confused |= vantage in doubted
        posts[vantage] = post
    links = [(hop.front, hop.back) for hop in layout.hops if not hop.doubt]
    links += [(front, back) for front in vantages for back in vantages if dials(front, back)]
    pairs = {(posts[front], posts[back]) for front, back in links if posts[front] is not posts[back]}
    for ahead, behind in pairs:
        ahead.behind.add(behind)
        behind.ahead.add(ahead)
    for _ in range(_LONGEST_PATH):
        for ahead, behind in pairs:
            behind.depth = max(behind.depth, ahead.depth + 1)
    return list(dict.fromkeys(posts.values()))


def side_by_side(posts: list[Post]) -> list[list[Post]]:
    """In groups within which no call can have passed two. Those nearest the clients come first."""
    groups: list[list[Post]] = []
    for post in sorted(posts, key=lambda post: post.depth):
        group = next((group for group in groups if all(_share_no_call(post, other) for other in group)), None)
        if group is None:
            groups.append(group := [])
        group.append(post)
    return groups


def _share_no_call(one: Post, other: Post) -> bool:
    own, others = one.vantage, other.vantage
    if one.depth != other.depth or other in one.ahead | one.behind:
        return False
    if one.ahead & other.ahead or one.behind & other.behind or (own.listen and are_replicas(own, others)):
        return True
    return own.witness is others.witness and not (one.is_confused or other.is_confused)


def _is_a_copy(one: Vantage, other: Vantage) -> bool:
    """Of two with the same listener's name."""
    own, others = one.witness, other.witness
    if own.is_capture or others.is_capture:
        return own.is_capture and others.is_capture and not set(one.opened).isdisjoint(other.opened)
    addresses = ((one.listen, other.listen), (one.upstream, other.upstream))
    if own.name != others.name or any(a and b and a != b for a, b in addresses):
        return False
    starts = [{run.start for run in witness.runs if run.is_whole} for witness in (own, others)]
    return not all(starts) or not starts[0].isdisjoint(starts[1])
