// How each event looks on the timeline: a shape for what it is, a tone for how bad, and a few words.

const CLOSE_NAMES = { fin: "FIN", reset: "TCP reset", error: "error" };
const SEVERITY_TONES = { error: "bad", warning: "warn", info: "info" };

function failureTone(event, tone = "bad") {
  if (event.rule) return "injected";
  return event.routine ? "plain" : tone;
}

function bySender(event) {
  return `from ${senderName(event.from)}${event.to ? ` to ${event.to}` : ""}`;
}

function callOutcome(call) {
  if (call.ended === "rst_stream") return `RST_STREAM ${call.code}`;
  if (call.ended === "goaway") return "refused by GOAWAY";
  if (call.ended === "cut") return "cut off";
  if (call.ended === "end_stream") return "no trailers";
  if (call.ended === "unseen") return "no longer inspected";
  return call.ended === "http" ? `HTTP ${call.http_status}` : call.status;
}

// `codes` is what the filter by code matches. `failure` makes a row one of those that come first. `lane` is the row
// of an event without a connection, or of one that concerns them all.
const LOOKS = {
  rst_stream: (e) => ({
    shape: "reset",
    tone: failureTone(e),
    title: `RST_STREAM ${e.code}`,
    codes: [e.code],
    failure: !e.routine,
    text: joined([
      bySender(e),
      e.after_trailers ? "after the trailers" : e.after_end && "after the call ended",
      e.reason,
    ]),
  }),
  goaway: (e) => ({
    shape: "goaway",
    tone: failureTone(e, "warn"),
    title: `GOAWAY ${e.code}`,
    codes: [e.code],
    failure: !e.routine,
    text: joined([
      bySender(e),
      e.debug && `“${e.debug}”`,
      `last stream ${e.last_stream}`,
      `${e.open_count} open`,
      e.refused_count && `${e.refused_count} refused`,
    ]),
  }),
  call: (e) => ({
    shape: { rst_stream: "reset", goaway: "goaway", cut: "close" }[e.ended] ?? "status",
    tone: failureTone(e),
    title: callOutcome(e),
    text: joined([bySender(e), e.message]),
    failure: !e.routine,
    codes: [e.code, e.ended === "http" ? `HTTP ${e.http_status}` : e.status].filter(Boolean),
  }),
  connection_close: (e) => ({
    shape: "close",
    tone: failureTone(e),
    title: `closed: ${CLOSE_NAMES[e.how]}`,
    failure: !e.routine,
    text: joined([bySender(e), e.error, e.streams_cut_count && `${plural(e.streams_cut_count, "stream")} cut off`]),
    codes: [CLOSE_NAMES[e.how]],
  }),
  fault: (e) => ({
    shape: "fault",
    tone: e.dry_run ? "plain" : "injected",
    title: `${e.dry_run ? "dry run" : "injected"}: ${e.fault}`,
    text: joined([`rule ${e.rule}`, e.at && `at ${e.at}`]),
    from: "proxy",
    failure: !e.dry_run,
  }),
  renewal: (e) => ({ shape: "renewal", tone: "good", title: "lease renewed", text: `${e.lease} · TTL ${e.ttl_s}s` }),
  lease: (e) => ({
    lane: "etcd",
    title: `lease ${e.action.replace("_ttl", " TTL")}`,
    text: joined([e.lease, e.ttl_s && `TTL ${e.ttl_s}s`]),
    ...(["granted", "revoked"].includes(e.action) ? {} : { shape: "status", tone: "bad", failure: true }),
  }),
  leader: (e) => ({
    lane: "etcd",
    shape: "leader",
    tone: "info",
    title: `term ${e.term}`,
    failure: Boolean(e.previous_term),
    text: joined([
      e.previous_term && `was ${e.previous_term}`,
      e.leader && `leader ${e.leader}`,
      e.member && `says ${e.member}`,
    ]),
  }),
  watch: (e) => ({
    shape: "note",
    tone: e.compact_revision ? "warn" : "plain",
    title: `watch ${e.watch_id} ${e.action}`,
    text: joined([
      e.key,
      e.revision && `revision ${e.revision}`,
      e.compact_revision && `compacted at ${e.compact_revision}`,
      e.reason,
    ]),
    failure: Boolean(e.compact_revision),
  }),
  finding: (e) => ({
    lane: "findings",
    shape: e.state === "open" ? "status" : "note",
    title: joined([e.kind, e.state === "resolved" && (e.withdrawn ? "withdrawn" : "resolved")], " "),
    tone: e.state === "open" ? SEVERITY_TONES[e.severity] : "good",
    text: e.withdrawn ?? e.summary,
    failure: e.state === "open",
  }),
  inspection_lost: (e) => ({
    tone: "warn",
    title: "inspection lost",
    text: joined([bySender(e), e.reason]),
    failure: true,
  }),
  limit: (e) => ({ tone: "warn", title: `limit ${e.limit}`, text: e.effect, failure: true }),
  internal_error: (e) => ({ tone: "bad", title: "a bug in h2scope", text: `${e.error} in ${e.where}`, failure: true }),
  log_dropped: (e) => ({
    tone: "warn",
    title: `${plural(e.count, "event")} not logged`,
    text: joined([e.sink, e.error]),
  }),
  rules: (e) => ({
    tone: e.error ? "warn" : "injected",
    title: `rules ${e.action}`,
    text: joined([e.rules.join(", "), e.source, e.error]),
  }),
  probe: (e) => ({
    title: `probed ${e.target}`,
    text: joined([e.reason, ...e.steps.map((step) => `${step.step} ${step.ok ? "ok" : "failed"}: ${step.detail}`)]),
  }),
  ready: (e) => ({
    title: "started",
    text: joined([e.proxy, ...e.listeners.map((l) => `${l.listen} → ${l.upstream}`)]),
  }),
  stopped: (e) => ({ title: "stopped", text: `${e.proxy} · after ${duration(e.uptime_s)}` }),
};

/** `serial` is the event's number in the history. */
function toMark(serial, event) {
  const plain = { shape: "note", tone: "plain", title: event.event, text: "", codes: [], failure: false };
  return { serial, event, time: parseTime(event.time), from: event.from, ...plain, ...LOOKS[event.event]?.(event) };
}

function markIcon(mark, attributes = {}) {
  return el(`i.mark.${mark.shape}.${mark.tone}`, attributes);
}
