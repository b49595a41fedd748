// Feeds the page from the data inside this file: the account that `explain` prints, and the timeline.

function accountLine({ line, remarks, call }) {
  return el(
    "tr",
    el("td.when", timeSpan(line.first, line.last)),
    el("td.place", line.seen_by),
    el("td.count", number(line.count)),
    el("td", el("span.what", line.what), list("ul.remarks", remarks), call && el("p.call.dim", call)),
  );
}

function drawLoads(loads, chosen = "client") {
  byId("load").hidden = !loads.length;
  fill(byId("load"), loads.map((load, index) => loadCard(`load ${index}`, load, chosen, (by) => drawLoads(loads, by))));
}

function showReport(data) {
  const { incidents, others, withdrawn, lines } = data;
  const rule = (mark, call) => data.rules[joined([mark.serial, call?.serial], " ")];
  const timeline = new Timeline({ rule, wantsChanged() {} }, Infinity);
  const sources = [...data.inputs.slice(0, 12), data.inputs.length > 12 && `and ${data.inputs.length - 12} more`];
  const places = Object.entries(data.failed_calls_by);

  byId("main").hidden = false;
  drawHeader(data.title, [], [
    ["incidents", incidents.filter((card) => !card.is_nested).length],
    ["failed calls", data.failed_calls, "bad"],
    ...(places.length > MOST_LISTENERS ? [] : places).map(([place, count]) => [`seen at ${place}`, count]),
    data.failed_connections > 0 && ["failed connections", data.failed_connections, "bad"],
  ]);
  fill(byId("state"), chip("report"));
  fill(
    byId("scope"),
    el("p.dim", joined([data.first && !data.window && `${timeSpan(data.first, data.until, 0)} UTC`, ...sources])),
    data.window && el("p.window", data.window.summary),
    data.paths.map((path) => el("p.path", el("b", "Path: "), path)),
    data.counted_twice && !data.headline.length && el("p.dim", data.counted_twice),
  );
  timeline.show(new Model({ ...data, cards: [...incidents, ...others] }, null));
  fill(
    byId("findings"),
    data.headline.map((text) => el("p.card.calm.plain", text)),
    findingCards(incidents, timeline, true),
    others.length > 0 && [el("h2", "Other findings"), findingCards(others, timeline, false)],
    withdrawnGroup(withdrawn),
  );
  byId("account").hidden = false;
  fill(
    byId("account"),
    lines.length > 0 && [
      el("h2", "What was seen, in order"),
      el("div.card.scrolls", table(["When (UTC)", "Seen by", "Times", "What"], lines.map(accountLine))),
    ],
    data.routine && el("p.routine.dim", data.routine),
    data.no_load && el("p.dim", data.no_load),
    data.notes.length > 0 && [el("h2", "Notes"), list("ul.notes", data.notes)],
  );
  drawLoads(data.loads);
  // The first incident's own evidence; failing that, the first failure.
  const pointer = incidents[0]?.pointers[0];
  const evidence = pointer && timeline.model.find(joined([pointer.stream, pointer.connection], "/"));
  const first = evidence ?? timeline.rows.find((row) => row.marks?.some((mark) => mark.failure) && row.type !== "lane");
  if (first) timeline.select(first);
}

bindTheme();
showReport(JSON.parse(byId("data").textContent));
