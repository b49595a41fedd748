// The findings: the gravest first, and each consequence under its cause.

const SEVERITIES = ["error", "warning", "info"];
const LISTED_FINDINGS = 6;

/** `calm` is what to say when nothing is open: {tone, text}. */
function drawFindings(every, calm, timeline) {
  const findings = every.filter((finding) => !finding.withdrawn);
  const withdrawn = every.filter((finding) => finding.withdrawn);
  const open = findings.filter((finding) => finding.state === "open");
  const resolved = findings.filter((finding) => finding.state !== "open");
  const counts = Object.entries({ open, resolved, withdrawn }).map(
    ([state, some]) => some.length && `${some.length} ${state}`,
  );
  fill(byId("findings-count"), joined(counts));
  // In a report all is past, so what was resolved matters as much as what was not.
  const [first, later] = timeline.model.live ? [open, resolved] : [findings, []];
  redraw(byId("findings"), [every, first.length || calm], () => {
    const cards = (some, unfold) =>
      causesFirst(some).map(([finding, depth], index) =>
        findingCard(finding, findings, depth, unfold && index === 0, timeline),
      );
    const all = cards(first, true);
    const rest = all.slice(LISTED_FINDINGS);
    return [
      !first.length && el(`p.card.calm.${calm.tone}`, prose(calm.text)),
      all.slice(0, LISTED_FINDINGS),
      rest.length > 0 && foldable(".group", "more findings", false, `${rest.length} more`, rest),
      later.length > 0 &&
        foldable(".group", "resolved", !first.length, `${later.length} resolved`, cards(later, false)),
      withdrawn.length > 0 &&
        foldable(".group", "withdrawn", false, `${withdrawn.length} withdrawn`, withdrawn.map(withdrawnLine)),
    ];
  });
}

function withdrawnLine(finding) {
  return el("p.withdrawn.dim", el("b.kind", finding.kind), " was withdrawn: ", prose(finding.withdrawn));
}

function candidateList(candidates = []) {
  const item = ({ summary, check }) => el("li", prose(summary), " ", el("span.dim", prose(check)));
  return candidates.length > 0 && [el("h4", "Candidates, and how to decide"), el("ul.candidates", candidates.map(item))];
}

function causeOf(finding, findings) {
  const named = findings.filter((other) => other.id === finding.caused_by && other !== finding);
  return named.find((other) => other.proxy === finding.proxy) ?? named[0];
}

/** Pairs of a finding and how deep it is nested. A cause ranks as high as the gravest thing that it led to. */
function causesFirst(findings) {
  const rank = (finding) => SEVERITIES.indexOf(finding.severity) * 2 + Number(finding.injected);
  const sorted = findings.toSorted(
    (a, b) => rank(a) - rank(b) || (b.first_seen ?? "").localeCompare(a.first_seen ?? ""),
  );
  const causes = new Map(sorted.map((finding) => [finding, causeOf(finding, sorted)]));
  const listed = new Map();
  const list = (finding, depth) => {
    if (listed.has(finding)) return;
    listed.set(finding, depth);
    for (const other of sorted) if (causes.get(other) === finding) list(other, depth + 1);
  };
  for (const finding of sorted) {
    const chain = new Set([finding]);
    for (const link of chain) if (causes.get(link)) chain.add(causes.get(link));
    list([...chain].at(-1), 0);
  }
  return [...listed];
}

function findingCard(finding, findings, depth, unfold, timeline) {
  const cause = causeOf(finding, findings);
  const tone = SEVERITY_TONES[finding.severity];
  const key = `finding ${finding.proxy} ${finding.id}`;
  const [since, latest] = [finding.first_seen || finding.time, finding.last_seen || finding.time].map(
    (time) => time && clockTime(parseTime(time)),
  );
  const where = joined([timeline.model.proxies.size > 1 && finding.proxy, finding.listener], " ");
  const summary = [
    el(
      "span.tags",
      chip(finding.severity, tone),
      el("b.kind", finding.kind),
      finding.injected && chip("injected", "injected"),
      finding.state === "resolved" && chip("resolved", "good"),
      el("span.dim", joined([finding.confidence, cause && `follows from ${cause.kind}`])),
      el(
        "span.dim.when",
        joined([
          where,
          finding.count > 1 && `${number(finding.count)} times`,
          since === latest ? since : `${since} to ${latest}`,
        ]),
      ),
    ),
    el("span.summary", prose(finding.summary)),
    el(
      "span.hint.dim",
      finding.injected ? "One of h2scope's own rules brought this about." : prose(finding.advice.replaceAll("\n", " ")),
    ),
  ];
  const reveal = () => {
    const connection = timeline.model.connectionOf(finding);
    if (!connection) return fill(button, `Connection #${finding.conn} is no longer in the history`);
    timeline.reveal(connection);
    byId("timeline").scrollIntoView();
    byId("rows").focus({ preventScroll: true });
  };
  const button = finding.conn && el("button", { onclick: reveal, "data-key": `${key} show` }, "Show on the timeline");
  const body = el(
    "div.reasons",
    el(
      "div",
      el("h4", "Evidence"),
      el(
        "ul",
        finding.evidence.map((line) => el("li", prose(line))),
      ),
    ),
    el(
      "div",
      candidateList(finding.candidates),
      el("h4", finding.injected ? "What to do if it were real" : "What to do"),
      finding.advice.split("\n").map((line) => el("p", prose(line))),
      button,
    ),
  );
  return foldable(`.card.finding.${tone}${depth ? ".consequence" : ""}`, key, unfold, summary, body);
}

/** What the lack of findings is worth. */
function calmVerdict(calls, unseen) {
  const blind = `${plural(unseen, "connection")} could not be inspected, and any failure inside went unseen.`;
  if (unseen) return { tone: "warn", text: `No open findings, but ${blind}` };
  return {
    tone: calls ? "good" : "plain",
    text: calls ? `No open findings in ${plural(calls, "call")}.` : "No findings.",
  };
}
