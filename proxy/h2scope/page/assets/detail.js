// The pane that tells all about the chosen row.

const MOST_LISTED_EVENTS = 50;
const KEYS = [
  ["↑ ↓", "choose a row"],
  ["← →", "fold and unfold"],
  ["n p", "next and previous failure"],
  ["+ − 0", "zoom in, out, to all"],
  ["/", "filter by method"],
  ["Esc", "choose nothing"],
];

/** `extras` has what had to be fetched: the `frames` of an open stream, and the `rule` that reinjects the failure. */
function drawDetail(row, extras, gone, stale) {
  const pane = byId("detail");
  const missing = extras.awaited && el("p.banner", `${extras.awaited.name} has no row: thinned out, or not listed yet.`);
  if (!row) return fill(pane, missing, keyHelp());
  if (row.type === "lane") return fill(pane, el("h3", row.name), el("p.dim", row.place.name), eventList(row.marks));
  const notice = gone && el("p.banner", `This ${row.type} is no longer listed. This is how it was last seen.`);
  const about = row.type === "stream" ? streamDetail(row, extras, stale) : connectionDetail(row, stale);
  fill(pane, missing, notice, about.top, extras.rule && ruleOffer(extras), about.facts, eventList(row.marks));
}

function keyHelp() {
  return [
    el("p.dim", "Choose a stream to see its last frames, or a connection to see its GOAWAYs and how it ended."),
    factList(KEYS.map(([keys, effect]) => [keys.split(" ").map((key) => el("kbd", key)), effect])),
  ];
}

/** The event that a rule could make happen again; and, for a close, the call that it cut. */
function reinjectable(row) {
  const endings = ["rst_stream", "goaway", "call", "connection_close"];
  const real = (mark) => mark.failure && !mark.event.rule && endings.includes(mark.event.event);
  const wentWithIt = row.connection && (row.cutBy || ["cut", "goaway"].includes(row.call?.event.ended));
  const failure = (wentWithIt ? row.connection : row).marks.find(real);
  const isCut = ({ call }) => call && real(call) && call.event.ended === "cut";
  const cut = [...(row.streams?.values() ?? [row])].find(isCut)?.call;
  // A close is logged only once both sides have hung up. Until then its call stands for it.
  return [failure ?? cut, failure?.event.event === "connection_close" ? cut : undefined];
}

/** Whose it is, and when it began. Of what began unseen, only the first sight is known. */
function origin(row, what) {
  const when = `${row.hasAge ? "" : "first seen "}${dateTime(row.start, 3)} UTC`;
  return el("p.dim.origin", joined([what, row.place.name, (row.connection ?? row).run, when]));
}

function verdict(row, stale) {
  const mark = tellingMark(row);
  if (!mark || (row.open && !mark.failure)) {
    const [tone, text, remark] = outcome(row, stale);
    const why = row.succeeded ? "It is over, and any other ending would have been logged." : remark;
    return el("p.verdict", chip(text, tone), " ", why);
  }
  const hasAge = mark.time && row.hasAge;
  return el(
    "p.verdict",
    chip(mark.title, mark.tone),
    ` ${joined([bySender(mark.event), hasAge && `after ${duration(mark.time - row.start)}`], " ")} `,
    mark.event.rule ? chip(`rule ${mark.event.rule}`, "injected") : !mark.failure && !row.failed && chip("routine"),
  );
}

function streamDetail(stream, extras, stale) {
  const known = { ...stream.live, ...(stream.ending?.event.stream && stream.ending.event), ...stream.call?.event };
  const steps = known.frames || extras.frames || stream.failed ? streamSteps(stream, known, extras.frames) : [];
  const top = [
    el("h3.method", stream.method ?? "Unknown method", stream.isInferred && " (inferred)"),
    origin(stream, `Stream ${stream.id} of connection #${stream.connection.id}`),
    verdict(stream, stale),
    known.message && known.message !== stream.ending?.title && el("p.message", known.message),
    steps.length
      ? sequenceDiagram(steps, stream.connection)
      : !stream.open && el("p.dim", "Its frames were not kept."),
  ];
  const facts = factList([
    ["Client reports", known.client_reports],
    ["Status", known.grpc === false ? null : joined([known.status, known.status_inferred && "inferred"])],
    ["HTTP status", known.http_status],
    ["Reason", known.reason],
    ["Request", traffic(known.request, known.request_open && "still open")],
    ["Response", known.response_started === false ? "none" : traffic(known.response)],
    ["Deadline", known.timeout_s && duration(known.timeout_s)],
    ["Client's GOAWAY", known.since_client_goaway_s != null && `${duration(known.since_client_goaway_s)} earlier`],
    ...Object.entries(known.detail ?? {}).map(([name, value]) => [name, plainValue(value)]),
    ["Client", known.client ?? stream.connection.facts.client],
    ["Certificate", known.client_subject],
    ["Trace id", known.trace_id],
    ["x-request-id", known.request_id],
    ["User agent", known.user_agent ?? stream.connection.facts.user_agent],
    ["Server", known.server],
  ]);
  return { top, facts };
}

function traffic(half, remark) {
  return (
    half && joined([plural(half.messages, "message"), size(half.bytes), `silent ${duration(half.silence_s)}`, remark])
  );
}

function plainValue(value) {
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

function connectionDetail(connection, stale) {
  const known = connection.facts;
  const steps = connectionSteps(connection);
  const failed = connection.tally.failed_calls?.[2];
  const sent = known.client_bytes >= 0 && `client ${size(known.client_bytes)} · upstream ${size(known.upstream_bytes)}`;
  const top = [
    el("h3", `Connection #${connection.id}`),
    origin(connection),
    verdict(connection, stale),
    known.error && el("p.message", known.error),
    uninspected(connection) && el("p.banner", "Its calls could not be read, so failures may have gone unseen."),
    steps.length > 0 && sequenceDiagram(steps, connection),
  ];
  const facts = factList([
    ["Client", known.client],
    ["Upstream", known.upstream],
    ["Protocol", known.protocol && `${known.protocol} · inspection ${known.inspection}`],
    [
      "Calls",
      joined([
        known.calls !== undefined && !uninspected(connection) && `${number(known.calls)} in all`,
        known.open_streams && `${number(known.open_streams)} open`,
        failed && `${connection.tally.is_exact ? "" : "at least "}${number(failed)} failed`,
      ]),
    ],
    [connection.tally.began_earlier ? "Sent in the capture" : "Sent", sent],
    ["Silent", known.silence_s !== undefined && !connection.tally.began_earlier && duration(known.silence_s)],
    ["Client reports", connection.marks.findLast(({ event }) => event.client_reports)?.event.client_reports],
    ["Client TLS", tlsFacts(known.tls)],
    ["Upstream TLS", tlsFacts(known.upstream_tls)],
    ["User agent", known.user_agent],
    ["Server", known.server],
  ]);
  return { top, facts };
}

function tlsFacts(tls) {
  if (!tls) return null;
  const { certificate } = tls;
  return joined([
    tls.mode,
    tls.version,
    tls.server_name && `SNI ${tls.server_name}`,
    tls.alpn ? `ALPN ${tls.alpn}` : tls.alpn_offered && `ALPN offered ${tls.alpn_offered.join(", ")}`,
    certificate && `${certificate.subject}, valid until ${certificate.not_after}`,
    tls.alert && `alert ${tls.alert} from ${senderName(tls.alert_from)}`,
    tls.error,
    tls.verify_error,
  ]);
}

function ruleOffer(extras) {
  const onclick = async ({ currentTarget: button }) => {
    try {
      await navigator.clipboard.writeText(extras.rule);
      extras.copied = "Copied";
    } catch {
      // There is no clipboard API on plain HTTP beyond localhost.
      getSelection().selectAllChildren(button.parentNode.nextSibling);
      extras.copied = document.execCommand("copy") ? "Copied" : "Selected: copy it";
    }
    fill(button, extras.copied);
  };
  const button = el("button", { onclick, "aria-live": "polite" }, extras.copied ?? "Copy rule");
  const use = "Save it, and start with `--rules FILE`. With `--faults api`, run `h2scope rules add FILE` instead.";
  const heading = el("div.heading", el("h4", "Make it happen again"), button);
  const body = [preformatted(extras.rule.trimEnd()), el("p.dim", prose(use))];
  return el("section.reinject", { "data-key": "rule" }, heading, body);
}

function eventList(marks) {
  if (!marks.length) return null;
  const latest = marks.slice(-MOST_LISTED_EVENTS).reverse();
  const item = (mark) => {
    const json = preformatted(JSON.stringify(mark.event, null, 2));
    const name = mark.event.event === "call" ? `call ended: ${mark.event.status}` : mark.title;
    const line = [el("time", clockTime(mark.time, 3)), markIcon(mark), el("span", el("b", name), " ", mark.text)];
    return foldable(".event", `event ${mark.event.event} ${mark.serial}`, false, line, json);
  };
  const title = latest.length < marks.length ? `The last ${latest.length} of ${number(marks.length)} events` : "Events";
  return [el("h4", `${title}, newest first`), latest.map(item)];
}
