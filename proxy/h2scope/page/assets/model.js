// Sorts the marks, and what is open right now, into connections and their streams.

class Model {
  /** `view` is what Python made of the events. `open` is the answer of /api/connections, or null in a report. */
  constructor(view, open) {
    Object.assign(this, { view, live: Boolean(open), connections: new Map(), lanes: new Map(), places: new Set() });
    this.end = parseTime(open?.time ?? view.until ?? "1970-01-01T00:00:00Z");
    this.start = view.first ? parseTime(view.first) : this.end;
    for (const tally of view.tallies) this.addTally(tally);
    for (const mark of view.marks) this.addMark(mark);
    for (const card of view.cards) this.addBlame(card);
    if (open) this.addOpen(open);
    for (const [first, last] of view.series.flatMap((series) => series.cells)) stretch(stretch(this, first), last);
    this.series = new Map(view.series.map((series) => [series.id, series]));
    for (const connection of this.connections.values()) this.conclude(connection);
    // What began before a window is drawn from its edge.
    if (view.window?.since) this.start = Math.min(this.end, Math.max(this.start, parseTime(view.window.since)));
  }

  connection(key, id, place, time) {
    if (!this.connections.has(key)) {
      const empty = { streams: new Map(), marks: [], facts: {}, tally: {}, unlisted: 0 };
      const run = this.view.runs?.[key.slice(key.indexOf(":") + 1)];
      this.connections.set(key, { type: "connection", key, id, run, place, start: time, end: time, ...empty });
      this.places.add(place.name);
    }
    return stretch(this.connections.get(key), time);
  }

  stream(connection, id, method, time, began = time) {
    if (!connection.streams.has(id)) {
      const [key, { place }] = [`${id}/${connection.key}`, connection];
      connection.streams.set(id, { type: "stream", key, connection, place, id, start: time, end: time, marks: [] });
    }
    const stream = connection.streams.get(id);
    stream.method = method ?? stream.method;
    stream.start = Math.min(stream.start, began);
    stretch(connection, stream.start);
    return stream.ending ? stream : stretch(stream, time);
  }

  addMark(mark) {
    const { event, time, place } = mark;
    stretch(this, time);
    if (mark.lane) {
      const key = `${mark.lane} ${place.name}`;
      if (!this.lanes.has(key)) this.lanes.set(key, { type: "lane", key, name: mark.lane, place, marks: [] });
      return this.lanes.get(key).marks.push(mark);
    }
    // A renewal does not say which listener saw it.
    if (mark.shape === "renewal" && !this.connections.has(mark.connection)) return;
    const connection = this.connection(mark.connection, event.conn, place, time);
    connection.failed ||= mark.failure;
    connection.reallyFailed ||= mark.failure && mark.tone !== "injected";
    if (event.stream) return this.addToStream(connection, mark);
    if (event.event.startsWith("connection_")) Object.assign(connection.facts, event);
    if (event.event === "connection_open") return;
    connection.marks.push(mark);
    if (event.event === "connection_close") connection.ending = mark;
    stretch(connection, mark.began ?? time);
    for (const { stream, method, age_s, ...doubts } of event.open_streams ?? event.streams_cut ?? []) {
      const listed = this.stream(connection, stream, method, time, age_s >= 0 && age_s < time ? time - age_s : time);
      Object.assign(listed, { lastMark: mark, isLate: doubts.joined_late });
      listed.isInferred ||= doubts.method_inferred;
      if (event.streams_cut) listed.cutBy = mark;
    }
  }

  addToStream(connection, mark) {
    const { event } = mark;
    const stream = this.stream(connection, event.stream, event.method, mark.time, mark.began);
    stream.marks.push(mark);
    stream.method ??= mark.method;
    stream.lastMark = mark;
    stream.failed ||= mark.failure;
    stream.hasAge ||= mark.began !== undefined && !event.joined_late;
    stream.isInferred ||= event.method_inferred;
    if (event.event === "call") stream.call = mark;
    // A reset comes just before the call that it ends, and says more.
    if (event.event === "call" || event.event === "rst_stream") stream.ending ??= mark;
  }

  addTally(tally) {
    const connection = stretch(this.connection(tally.key, tally.conn, tally.place, tally.first), tally.last);
    connection.tally = tally;
    connection.facts.client ??= tally.client;
    connection.failed ||= tally.failed || tally.injected;
    connection.reallyFailed ||= tally.failed;
  }

  /** A connection can fail with no event of its own saying so, as when a client gives up on a handshake. */
  addBlame({ blames, pointers, place, tone, finding }) {
    for (const { connection: key, conn, stream, time } of blames ? pointers : []) {
      const known = this.connections.get(key);
      if (stream || (known?.failed && !onlyHungUp(known))) continue;
      const connection = Object.assign(this.connection(key, conn, place, time), { failed: true });
      connection.reallyFailed = !finding.injected;
      const look = { shape: "status", tone, title: finding.kind, text: finding.summary, failure: true, isBlame: true };
      connection.marks.push({ serial: finding.id, time, event: finding, place, ...look });
    }
  }

  addOpen(open) {
    const now = parseTime(open.time);
    Object.assign(this, { openMethod: open.method, listedAt: now });
    for (const facts of open.connections) {
      const place = { name: facts.listener, proxy: open.proxy, is_capture: open.isCapture };
      const connection = this.connection(`${facts.conn}`, facts.conn, place, parseTime(facts.opened));
      if (connection.ending) continue;
      Object.assign(connection, { facts, open: true, unlisted: facts.matching_streams - facts.streams.length });
      connection.isWhollyListed = facts.streams.length === facts.open_streams;
      for (const live of facts.streams) {
        const stream = this.stream(connection, live.stream, live.method, now, now - live.age_s);
        if (!stream.ending) Object.assign(stream, { live, open: true, hasAge: !live.joined_late, end: this.end });
        stream.isInferred ||= live.method_inferred;
      }
    }
    for (const { conn, matching_streams: unlisted, ...facts } of open.others) {
      const connection = this.connections.get(`${conn}`);
      if (!connection || connection.ending) continue;
      Object.assign(connection, { open: true, unlisted, isWhollyListed: !facts.open_streams });
      Object.assign(connection.facts, facts);
    }
  }

  conclude(connection) {
    const { view } = this;
    // Its close can have been thinned out. It is then missing among those that are open.
    const untallied = view.tallies_all_open && connection.facts.event && !connection.tally.key;
    const isMissing = this.live ? !connection.open && connection.start < this.listedAt : untallied;
    const closed = connection.ending || connection.tally.closed || isMissing;
    const toldAge = connection.marks.some((mark) => mark.began < mark.time);
    connection.hasAge = !connection.tally.began_earlier && Boolean(connection.facts.client || toldAge);
    if (connection.open) connection.end = this.end;
    // Its bar goes on as far as its log does. Nothing says that it ended.
    else if (!closed) connection.unseenUntil = view.ends?.[connection.place.proxy] ?? this.end;
    for (const stream of connection.streams.values()) {
      if (stream.ending || stream.open) continue;
      if (stream.cutBy) Object.assign(stream, { ending: stream.cutBy, failed: stream.cutBy.failure, hasAge: !stream.isLate });
      else if (closed || (connection.isWhollyListed && stream.lastMark.time < this.listedAt)) {
        // Every other ending is logged.
        stream.succeeded = stream.lastMark.serial > view.whole_after && !uninspected(connection);
      } else if (connection.open && !stream.failed) connection.streams.delete(stream.id);
      else stream.unseenUntil = connection.unseenUntil ?? this.end;
    }
    // All that is known of it is that it once opened.
    if (this.live && !connection.open && !connection.failed && !connection.marks.length && !connection.streams.size) {
      this.connections.delete(connection.key);
    } else stretch(this, connection.start);
  }

  find(key) {
    const [, stream, connection] = /^(?:(\d+)\/)?(.*)$/s.exec(key);
    const found = this.connections.get(connection) ?? this.lanes.get(key);
    return stream ? found?.streams.get(Number(stream)) : found;
  }
}

function stretch(span, time) {
  span.start = Math.min(span.start, time);
  span.end = Math.max(span.end, time);
  return span;
}

/** Whether the frames of this connection went unseen. One that never spoke had none. */
function uninspected({ facts, marks }) {
  if (marks.some(({ event }) => event.event === "inspection_lost")) return true;
  return Boolean(facts.inspection) && facts.inspection !== "full" && facts.protocol !== "unknown";
}

/** In words, if it had any. */
function failedCalls({ tally, streams }) {
  const calls = tally.failed_calls?.[2] ?? [...streams.values()].filter(({ call }) => call?.failure).length;
  return calls > 0 && `${tally.is_exact ? "" : "at least "}${plural(calls, "failed call")}`;
}

/** Its one failure is a FIN before any call, which says less than a finding does. */
function onlyHungUp({ marks, ending }) {
  const close = ending?.event;
  return close?.how === "fin" && !close.calls && !close.rule && marks.every((mark) => !mark.failure || mark === ending);
}

/** The event that says most of how a connection or a stream fared. */
function tellingMark(row) {
  if (row.type === "stream") return row.ending;
  const failure = row.marks.find((mark) => mark.isBlame) ?? row.marks.find((mark) => mark.failure);
  const title = failedCalls(row);
  if (failure || !title) return failure ?? row.marks.find((mark) => mark.shape === "goaway") ?? row.ending;
  return { title, tone: row.reallyFailed ? "bad" : "injected", failure: true, event: {} };
}
