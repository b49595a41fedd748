// The findings, in the order in which they are given.

const LISTED_POINTERS = 8;

/** The first is open unless the reader has closed it. */
function findingCards(cards, timeline, opensFirst) {
  return cards.map((card, index) => findingCard(card, opensFirst && index === 0, timeline));
}

function cardGroup(name, cards, open, draw) {
  return cards.length > 0 && foldable(".group", name, open, `${number(cards.length)} ${name}`, draw(cards));
}

function withdrawnGroup(cards) {
  const line = ({ finding: one }) => el("p.withdrawn.dim", el("b.kind", one.kind), " was withdrawn: ", one.withdrawn);
  return cardGroup("withdrawn", cards, false, (some) => some.map(line));
}

function findingCard(card, open, timeline) {
  const { finding, tone } = card;
  const when = timeSpan(finding.first_seen || finding.time, finding.last_seen || finding.time);
  const advice = finding.advice.split("\n").map((line) => el("span.line", prose(line)));
  const summary = [
    el(
      "span.tags",
      card.heading && el("b.heading", card.heading),
      chip(finding.severity, tone),
      el("b.kind", finding.kind),
      finding.injected && chip("injected", "injected"),
      finding.state === "resolved" && chip("resolved", "good"),
      el("span.dim.sureness", joined([finding.confidence, card.follows && `follows from ${card.follows}`])),
      el("span.dim.when", joined([card.place.name, plural(finding.count, "time"), when])),
    ),
    el("span.summary", finding.summary),
    card.made_by.map((text) => el("span.made-by", text)),
    card.asides.map((text) => el("span.aside.dim", text)),
    el("span.advice", el("b", "What to do: "), advice),
  ];
  const candidates = (finding.candidates ?? []).map((one) => [one.summary, " ", el("span.dim", one.check)]);
  const body = el(
    "div.reasons",
    el("div", el("h4", "Evidence"), list("ul.evidence", finding.evidence)),
    el(
      "div",
      candidates.length > 0 && [el("h4", "Candidates, and how to decide"), list("ul.candidates", candidates)],
      pointerList(card, timeline),
    ),
  );
  return foldable(`.card.finding.${tone}${card.is_nested ? ".consequence" : ""}`, finding.id, open, summary, body);
}

/** They lead only to the finding's own rows. */
function pointerList({ pointers, finding }, timeline) {
  if (!pointers.length) return null;
  const keyOf = ({ connection, stream }) => (stream ? `${stream}/${connection}` : connection);
  const isHeld = (pointer) => timeline.canReveal(keyOf(pointer), pointer.connection);
  const nameOf = ({ conn, stream }) => `#${conn}${stream ? `/${stream}` : ""}`;
  const show = (pointer) => ({
    onclick: () => timeline.reveal({ key: keyOf(pointer), connectionKey: pointer.connection, name: nameOf(pointer) }),
  });
  const held = pointers.filter(isHeld);
  const link = (pointer) => {
    const name = nameOf(pointer);
    return el("button.pointer", { ...show(pointer), title: dateTime(pointer.time, 3), "data-key": name }, name);
  };
  const [rest, gone] = [held.slice(LISTED_POINTERS), pointers.length - held.length];
  const remarks = [
    finding.count > pointers.length && `It names ${number(pointers.length)} of its ${number(finding.count)}.`,
    gone && `${number(gone)} that it names ${gone === 1 ? "has" : "have"} no row: thinned out, or never logged.`,
  ];
  return el(
    "div.pointers",
    el("h4", "Where it happened"),
    held.length > 0 && el("button", show(held[0]), "Show on the timeline"),
    held.slice(0, LISTED_POINTERS).map(link),
    cardGroup(`more of ${finding.kind}`, rest, false, (some) => some.map(link)),
    el("p.dim", joined(remarks, " ")),
  );
}
