// Who is loading the server: the tables of `h2scope top`, as Python has added them up and ordered them.

const GROUPINGS = { client: "Client", method: "Method", prefix: "Key prefix" };

function loadTable(top) {
  const rows = [...top.rows, top.other].filter(Boolean);
  const line = (row, kind = "") => {
    const cells = [
      number(row.calls),
      number(row.errors),
      size(row.request_bytes),
      size(row.response_bytes),
      duration(row.time_s),
      number(row.watches),
    ];
    const inferred = top.by === "method" && row.calls_inferred ? ` (${number(row.calls_inferred)} inferred)` : "";
    const estimate = row.estimate && [chip("estimate", "warn"), " "];
    const name = el("td.name", { title: row.address }, estimate, row.name + inferred);
    return el(`tr${kind}`, name, cells.map((cell) => el("td", cell)));
  };
  const columns = [GROUPINGS[top.by], "Calls", "Errors", "Sent", "Received", "Time", "Watches"];
  // The count shows that there are rows to scroll to.
  const total = { ...top.total, name: `Total of ${plural(rows.length, "row")}` };
  const body = [rows.map((row) => line(row)), rows.length > 1 && line(total, ".total")];
  const remarks = [...top.notes, rows.some((row) => row.estimate) && "The figures of an estimate are lower bounds."];
  return [
    rows.length > 0 ? el("div.scrolls", table(columns, body)) : !top.notes.length && el("p.dim", "Nothing is counted."),
    remarks.filter(Boolean).map((remark) => el("p.dim", remark)),
  ];
}

/** `load` has `tables` by their grouping. Only the chosen one shows, except in print. */
function loadCard(key, load, chosen, choose) {
  const [any] = Object.values(load.tables);
  const button = ([by, name]) =>
    el("button", { onclick: () => choose(by), "aria-pressed": by === chosen }, `By ${name.toLowerCase()}`);
  const when = `${timeSpan(any.since, any.until, 0)} UTC`;
  return foldable(
    ".card.load",
    key,
    true,
    [el("b", load.title ?? "Load"), el("span.dim", `heaviest first · ${when}`)],
    el("div.groupings", { role: "group", "aria-label": "Group the load" }, Object.entries(GROUPINGS).map(button)),
    Object.values(load.tables).map((top) => el(`div.table${top.by === chosen ? "" : ".unchosen"}`, loadTable(top))),
    (load.notes ?? []).map((note) => el("p.dim.note", note)),
  );
}
