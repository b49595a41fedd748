// Draws the rows. Only those in sight exist as elements, so ten thousand cost no more than thirty.

const ROW_HEIGHT = 28;
const SPARE_ROWS = 6;
const MARK_PIXELS = 3;
const MOST_LEADER_LINES = 50;
const MOST_PRINTED_ROWS = 2000;

/** `look` has the span and the axis's width, and says whether the picture is stale and whether it goes on paper. */
function drawSheet(rows, model, look) {
  const list = byId("rows");
  const first = look.printing ? 0 : Math.max(0, Math.floor(list.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const room = look.printing ? MOST_PRINTED_ROWS : Math.ceil(list.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
  byId("sheet").style.height = `${rows.length * ROW_HEIGHT}px`;
  const drawn = rows.slice(first, first + room).map((row, offset) => {
    const folded = look.folds.get(row.key) === "folded";
    const attributes = {
      id: `row-${first + offset}`,
      role: "treeitem",
      "data-key": row.key,
      "data-index": first + offset,
      "aria-level": row.connection ? 2 : 1,
      "aria-selected": row.key === look.chosenKey,
      "aria-expanded": row.shownStreams ? !folded : null,
      style: { top: `${(first + offset) * ROW_HEIGHT}px` },
    };
    const cells = row.marks && [rowLabel(row, folded, model), rowTrack(row, look), rowOutcome(row, look)];
    return el(`div.row.columns.${row.type}`, attributes, cells ?? aside(row, look));
  });
  const lines = [
    ticks(look.span, look.width).map(({ left }) => el("i.gridline", { style: { left } })),
    rows
      .flatMap((row) => (row.type === "lane" ? row.marks : []))
      .filter((mark) => mark.shape === "leader" && mark.failure && within(mark.time, look.span))
      .slice(-MOST_LEADER_LINES)
      .map((mark) => el("i.election", placed(mark.time, look.span))),
  ];
  const backdrop = el("div.backdrop.columns", { "aria-hidden": true }, el("div"), el("div.track", lines));
  const cut = look.printing && rows.length > room && `${plural(rows.length - room, "more row")} are not printed.`;
  const empty = el("p.empty", { style: { top: `${rows.length * ROW_HEIGHT}px` } }, look.emptyText || cut);
  fill(byId("sheet"), drawn, backdrop, (look.emptyText || cut) && empty);
  const chosen = drawn.find((node) => node.ariaSelected === "true");
  if (chosen) list.setAttribute("aria-activedescendant", chosen.id);
  else list.removeAttribute("aria-activedescendant");
}

/** A row that stands for streams which have none of their own. */
function aside({ more, connection }, look) {
  if (more) return el("div.label", `${look.printing ? "Not printed:" : "Show"} ${plural(more, "more stream")}`);
  const { count, isExact } = connection.thinned;
  return [
    el("div.label", `${isExact ? "" : "at least "}${plural(count, "more failed call")}`),
    el("div.track", thinnedBar(connection, look.span)),
    el("div.outcome.dim", "thinned out, over the whole connection"),
  ];
}

function thinnedBar({ thinned, reallyFailed }, span) {
  const tone = reallyFailed ? "bad" : "injected";
  return thinned && el(`i.bar.thin.${tone}`, { style: extent(thinned.start, thinned.end, span) });
}

function placed(time, span) {
  return { style: { left: percent(position(time, span)) } };
}

function extent(start, end, span) {
  return { left: percent(position(start, span)), width: percent(position(end, span) - position(start, span)) };
}

function rowLabel(row, folded, model) {
  const whose = model.places.size > 1 && el("span.dim.place", row.place.name);
  if (row.type === "lane") return el("div.label", el("span", row.name), whose);
  if (row.type === "stream") {
    // The service gives way first, since the last part tells methods apart.
    const [, service, last] = /^(.{2,}(?=\/))?(.*)$/s.exec(shortMethod(row.method));
    const style = { maxWidth: `calc(100% - ${Math.max(4, `${row.id}`.length) * 8 + 6}px)` };
    const method = el("span.method", { style }, service && el("span.service", service), el("span", last));
    const doubt = row.isInferred && el("span.dim", "(inferred)");
    return el("div.label", { title: row.method }, el("span.id", row.id), method, doubt, whose);
  }
  const { client, upstream } = row.facts;
  return el(
    "div.label",
    { title: joined([client, row.place.name, upstream], " → ") },
    el("span.twisty", { "aria-hidden": true }, row.shownStreams > 0 && (folded ? "▸" : "▾")),
    el("b", `#${row.id}`),
    row.run && el("span.run", row.run),
    el("span", client),
    whose,
  );
}

function rowTrack(row, { span, width }) {
  const spot = (mark) => Math.round((position(mark.time, span) * width) / MARK_PIXELS);
  // Of the marks that would lie on top of each other, the latest failure is drawn.
  const visible = new Map();
  const folded = row.type === "connection" ? [...row.streams.values()].flatMap((stream) => stream.marks) : [];
  const echoes = new Map(folded.filter((m) => m.failure && within(m.time, span)).map((mark) => [spot(mark), mark]));
  for (const mark of row.marks) {
    const place = `${mark.shape} ${spot(mark)}`;
    const repeatsReset = mark === row.call && row.ending !== mark;
    if (within(mark.time, span) && !repeatsReset && (mark.failure || !visible.get(place)?.failure)) {
      visible.set(place, mark);
    }
  }
  const icons = [...visible.values()].map((mark) => {
    const title = joined([clockTime(mark.time, 3), mark.title, mark.text]);
    return markIcon(mark, { ...placed(mark.time, span), title });
  });
  const echoIcons = [...echoes.values()].map((mark) => el(`i.echo.${mark.tone}`, placed(mark.time, span)));
  return el("div.track", row.type !== "lane" && rowBars(row, span), echoIcons, icons);
}

function within(time, span) {
  return time >= span.start && time <= span.end;
}

function rowBars(row, span) {
  const tone = row.open ? "info" : row.type === "stream" && row.ending?.failure ? row.ending.tone : "plain";
  const unseen = row.type === "connection" ? uninspected(row) : !row.open && !row.ending;
  return [
    el(`i.bar.${tone}${unseen ? ".unseen" : ""}`, { style: extent(row.start, row.end, span) }),
    thinnedBar(row, span),
    row.unseenUntil && el("i.bar.info.unseen.unended", { style: extent(row.end, row.unseenUntil, span) }),
  ];
}

function rowOutcome(row, look) {
  const [tone, text, remark] = outcome(row, look.stale);
  return el("div.outcome", { title: joined([text, remark]) }, el(`span.${tone}`, text), " ", el("span.dim", remark));
}

/** The tone, the words and a lesser remark. */
function outcome(row, stale) {
  if (row.type === "lane") return [row.marks.at(-1).tone, row.marks.at(-1).title];
  const telling = tellingMark(row);
  const open = stale ? ["plain", "was open"] : ["info", "open"];
  const closer = senderName(row.facts?.closed_by);
  if (row.type === "connection" && uninspected(row) && !telling?.failure) {
    return ["warn", "not inspected", row.facts.protocol];
  }
  if (telling?.event.event === "connection_close" && row.type === "stream") return [telling.tone, "cut off"];
  if (telling && (telling.failure || !row.open)) {
    const state = row.open && (closer ? `closed by ${closer}` : open[1]);
    const calls = row.type === "connection" && failedCalls(row);
    const remark = joined([senderName(telling.sender) ?? state, calls !== telling.title && calls]);
    return [telling.tone, telling.title.replace("RST_STREAM", "RST"), remark];
  }
  if (row.unseenUntil) return ["plain", "no end seen"];
  if (!row.open) return ["plain", row.succeeded ? "ended OK" : "ended", !row.succeeded && "how is not known"];
  if (closer) return ["plain", "half closed", closer];
  if (row.type === "connection") return [...open, telling?.title ?? plural(row.facts.calls, "call")];
  const unanswered = row.live.joined_late ? "no answer seen in" : "no answer for";
  if (!row.live.response_started) return [...open, `${unanswered} ${duration(row.live.age_s)}`];
  const quiet = Math.min(row.live.request.silence_s, row.live.response.silence_s);
  return [...open, quiet >= 5 ? `quiet ${duration(Math.round(quiet))}` : plural(row.live.response.messages, "message")];
}
