// Folds events, and what is open right now, into connections and their streams.

const LANES = { findings: "Findings", etcd: "etcd leaders and leases", proxy: "h2scope" };

class Model {
  /** `marks` are in order of time. `open` is the answer of /api/connections, or null in a report. */
  constructor(marks, open) {
    this.live = Boolean(open);
    this.connections = new Map();
    this.lanes = Object.entries(LANES).map(([key, name]) => ({ type: "lane", key, name, marks: [] }));
    this.codes = new Set();
    this.proxies = new Set();
    this.unlisted = 0;
    this.runs = new Map();
    this.end = open ? parseTime(open.time) : (marks.at(-1)?.time ?? 0);
    this.start = this.end;
    const findings = marks.filter(({ event }) => event.event === "finding");
    // By id, when each finding was last withdrawn. What it said until then blames no connection.
    this.withdrawnAt = new Map(findings.filter(({ event }) => event.withdrawn).map((m) => [m.event.id, m.time]));
    for (const mark of marks) this.addMark(mark);
    if (open) this.addOpen(open);
    for (const connection of this.connections.values()) this.start = Math.min(this.start, connection.start);
  }

  /** A proxy numbers its connections from 1 each time it starts. */
  connectionKey(proxy, id) {
    return `${id}:${this.runs.get(proxy) ?? 0}:${proxy}`;
  }

  connection(proxy, id, time) {
    const key = this.connectionKey(proxy, id);
    if (!this.connections.has(key)) {
      const empty = { streams: new Map(), marks: [], facts: {}, failed: false, open: false };
      this.connections.set(key, { type: "connection", key, proxy, id, start: time, end: time, ...empty });
    }
    return stretch(this.connections.get(key), time);
  }

  stream(connection, id, method, time, age = 0) {
    if (!connection.streams.has(id)) {
      const empty = { marks: [], failed: false, open: false };
      const key = `${id}/${connection.key}`;
      connection.streams.set(id, { type: "stream", key, connection, id, start: time, end: time, ...empty });
    }
    const stream = connection.streams.get(id);
    stream.method ??= method;
    stream.start = Math.min(stream.start, time - age);
    stretch(connection, stream.start);
    return stream.ending ? stream : stretch(stream, time);
  }

  addMark(mark) {
    const { event, time } = mark;
    stretch(this, time);
    this.proxies.add(event.proxy);
    if (mark.failure) [this.firstFailure, this.lastFailure] = [this.firstFailure ?? time, time];
    for (const code of mark.codes) this.codes.add(code);
    if (event.event === "ready" && !this.live) this.runs.set(event.proxy, mark.serial);
    if (event.event === "finding") this.blameConnection(mark);
    if (mark.lane || !event.conn) {
      this.lanes.find((lane) => lane.key === (mark.lane ?? "proxy")).marks.push(mark);
      return;
    }
    const connection = this.connection(event.proxy, event.conn, time);
    connection.facts.listener ??= event.listener;
    connection.failed ||= mark.failure;
    connection.reallyFailed ||= mark.failure && mark.tone !== "injected";
    if (event.stream) this.addToStream(connection, mark);
    else this.addToConnection(connection, mark);
  }

  /** A connection can fail with no event of its own saying so, as when a client gives up on a handshake. */
  blameConnection(mark) {
    const { event } = mark;
    const connection = this.connections.get(this.connectionKey(event.proxy, event.conn));
    if (!connection || connection.failed || !mark.failure || event.severity === "info") return;
    if (mark.time <= this.withdrawnAt.get(event.id)) return;
    Object.assign(connection, { failed: true, reallyFailed: !event.injected });
    connection.marks.push(mark);
  }

  addToStream(connection, mark) {
    const { event, time } = mark;
    const stream = this.stream(connection, event.stream, event.method, time, event.age_s ?? event.duration_s ?? 0);
    stream.marks.push(mark);
    stream.failed ||= mark.failure;
    if (event.event === "call") stream.call = mark;
    // A reset comes just before the call that it ends, and says more.
    if (event.event === "call" || event.event === "rst_stream") stream.ending ??= mark;
  }

  addToConnection(connection, mark) {
    const { event, time } = mark;
    if (event.event.startsWith("connection_")) Object.assign(connection.facts, event);
    if (event.event === "connection_open") return;
    connection.marks.push(mark);
    if (event.event === "connection_close") connection.ending = mark;
    stretch(connection, time - (event.age_s ?? 0));
    for (const listed of event.open_streams ?? event.streams_cut ?? []) {
      this.stream(connection, listed.stream, listed.method, time, listed.age_s);
    }
  }

  addOpen(open) {
    const now = parseTime(open.time);
    this.proxies.add(open.proxy);
    for (const facts of open.connections) {
      const connection = this.connection(open.proxy, facts.conn, parseTime(facts.opened));
      if (connection.ending) continue;
      Object.assign(connection, { facts, open: true, end: this.end });
      connection.unlisted = facts.matching_streams - facts.streams.length;
      for (const live of facts.streams) {
        const stream = this.stream(connection, live.stream, live.method, now, live.age_s);
        if (!stream.ending) Object.assign(stream, { live, open: true, end: this.end });
      }
    }
    this.unlisted = open.unlisted;
    // All that is known of these is that they once opened.
    for (const [key, known] of this.connections) {
      if (!known.open && !known.marks.length && !known.streams.size) this.connections.delete(key);
    }
  }

  find(key) {
    const [, stream, connection] = /^(?:(\d+)\/)?(.*)$/s.exec(key);
    const found = this.connections.get(connection) ?? this.lanes.find((lane) => lane.key === key);
    return stream ? found?.streams.get(Number(stream)) : found;
  }

  connectionOf(finding) {
    const time = parseTime(finding.time);
    const isIt = (known) => known.id === finding.conn && known.proxy === finding.proxy && known.start <= time + 0.001;
    return [...this.connections.values()].findLast(isIt);
  }
}

function stretch(span, time) {
  span.start = Math.min(span.start, time);
  span.end = Math.max(span.end, time);
  return span;
}

/** Whether the frames of this connection went unseen. One that never spoke had none. */
function uninspected({ facts }) {
  return Boolean(facts.inspection) && facts.inspection !== "full" && facts.protocol !== "unknown";
}
