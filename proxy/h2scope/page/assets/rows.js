// Chooses and orders the timeline's rows.

const BRIEF_STREAMS = 12;

/** `filter` has method, code, sender, place, failures, start and end. `folds` has "folded" or "whole" by connection. */
function chooseRows(model, filter, folds) {
  const inPlace = (row) => placeMatches(row.place, filter);
  const inRange = (mark) => within(mark.time, filter);
  const rows = [...model.lanes.values()].filter((lane) => inPlace(lane) && lane.marks.some(inRange));
  rows.sort((a, b) => a.key.localeCompare(b.key));
  const chosen = { rows, connections: 0, streams: 0 };
  // Open streams that the proxy only counted have no code or sender yet, and have not failed.
  const countsUnlisted = !(filter.code || filter.sender || filter.failures) && model.openMethod === filter.method;
  for (const connection of [...model.connections.values()].filter(inPlace).sort(mostTellingFirst)) {
    if (!overlaps(connection, filter)) continue;
    const streams = [...connection.streams.values()].filter((stream) => streamMatches(stream, filter));
    const total = streams.length + (countsUnlisted ? connection.unlisted : 0);
    const thinned = (connection.thinned = thinnedCalls(connection, filter, model));
    if (!total && !thinned && !connectionMatches(connection, filter)) continue;
    chosen.connections += 1;
    chosen.streams += total;
    connection.shownStreams = total;
    rows.push(connection);
    const fold = folds.get(connection.key);
    if (fold === "folded") continue;
    const listed = fold === "whole" ? streams : briefly(streams, filter.chosenKey);
    for (const stream of listed.sort((a, b) => a.id - b.id)) rows.push(stream);
    const more = total - listed.length;
    if (more) rows.push({ type: "more", key: `more of ${connection.key}`, connection, more });
    if (thinned) rows.push({ type: "thinned", key: `thinned of ${connection.key}`, connection });
  }
  return chosen;
}

/** How many failed calls that match the filter have no row. Only the whole connection's count is known. */
function thinnedCalls({ tally, streams }, filter, model) {
  if (!tally.failed_calls) return null;
  const [start, end, all] = tally.failed_calls;
  if (!overlaps({ start, end }, filter)) return null;
  const isNarrowed = filter.method || filter.code || filter.sender;
  const sum = (kinds) => kinds.reduce((total, [, count]) => total + count, 0);
  const kinds = Object.entries(tally.by_series).map(([id, count]) => [model.series.get(Number(id)), count]);
  const matching = kinds.filter(([one]) => one && methodMatches(one.method, filter) && markMatches(one, filter));
  const always = { ...filter, start: -Infinity, end: Infinity };
  const held = [...streams.values()].filter((stream) => stream.ending?.failure && streamMatches(stream, always));
  const count = (isNarrowed ? sum(matching) : all) - held.length;
  const isExact = tally.is_exact && !(isNarrowed && (model.view.is_lumped || sum(kinds) < all));
  return count > 0 ? { count, isExact, start, end } : null;
}

/** Those with real failures, then injected ones, newest first; the open ones, oldest first; the rest, newest first. */
function mostTellingFirst(a, b) {
  const rank = (connection) => (connection.reallyFailed ? 0 : connection.failed ? 1 : connection.open ? 2 : 3);
  return rank(a) - rank(b) || (rank(a) === 2 ? a.start - b.start : b.start - a.start);
}

/** One failure of each kind comes first. Then the latest failures and the oldest open streams share the room. */
function briefly(streams, chosenKey) {
  const failed = streams.filter((stream) => stream.failed);
  const kinds = new Map(failed.map((stream) => [(stream.call ?? stream.lastMark).kind, stream]));
  const open = streams.filter((stream) => stream.open && !stream.failed);
  const rest = streams.filter((stream) => !stream.open && !stream.failed).reverse();
  const forFailed = BRIEF_STREAMS - Math.min(open.length, BRIEF_STREAMS / 3);
  const failures = [...new Set([...kinds.values(), ...failed.reverse()])].slice(0, forFailed);
  const few = [...failures, ...open, ...rest].slice(0, BRIEF_STREAMS);
  const chosen = streams.find((stream) => stream.key === chosenKey);
  return chosen && !few.includes(chosen) ? [...few, chosen] : few;
}

function overlaps(span, filter) {
  return (span.unseenUntil ?? span.end) >= filter.start && span.start <= filter.end;
}

/** What concerns a whole proxy concerns each of its listeners. */
function placeMatches({ name, proxy }, { place, proxyOfPlace }) {
  return !place || name === place || (name === proxy && proxy === proxyOfPlace);
}

function methodMatches(method, filter) {
  return !filter.method || Boolean(method?.toLowerCase().includes(filter.method));
}

/** The code, the sender and the failure must be those of one mark, or of one series of counts. */
function markMatches(mark, { code, sender, failures }) {
  return (!code || mark.codes?.includes(code)) && (!sender || mark.sender === sender) && (!failures || mark.failure);
}

function marksMatch(marks, filter) {
  return !(filter.code || filter.sender || filter.failures) || marks.some((mark) => markMatches(mark, filter));
}

function streamMatches(stream, filter) {
  const marks = stream.cutBy ? [...stream.marks, stream.cutBy] : stream.marks;
  return overlaps(stream, filter) && methodMatches(stream.method, filter) && marksMatch(marks, filter);
}

function connectionMatches(connection, filter) {
  const concernsMethod = ({ event }) =>
    !filter.method || (event.open_streams ?? event.streams_cut)?.some(({ method }) => methodMatches(method, filter));
  const marks = [...connection.marks, { failure: connection.failed, event: {} }].filter(concernsMethod);
  return marks.length > 0 && marksMatch(marks, filter);
}
