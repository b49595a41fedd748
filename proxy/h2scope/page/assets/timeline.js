// What the reader has asked of the timeline: filters, range, folds and the chosen row; by mouse or by keyboard.

const RANGES = [
  ["1m", 60],
  ["5m", 300],
  ["15m", 900],
  ["1h", 3600],
  ["All", Infinity],
];
const SHORTEST_SPAN = 0.005;
const PRINTED_AXIS_PIXELS = 260;

class Timeline {
  /** `source` has `frames(stream)`, `rule(mark, call)` and `wantsChanged()`. */
  constructor(source, lastSeconds) {
    this.source = source;
    this.lastSeconds = lastSeconds;
    this.zoomed = null;
    this.folds = new Map();
    this.chosen = null;
    this.extras = {};
    this.rows = [];
    this.bindControls();
    this.bindRows();
  }

  show(model) {
    const list = byId("rows");
    const topIndex = Math.floor(list.scrollTop / ROW_HEIGHT);
    const topKey = list.scrollTop > 0 && this.rows[topIndex]?.key;
    this.model = model;
    this.arrange();
    // New rows above must not move what the reader is looking at.
    const moved = this.indexOf(topKey) - topIndex;
    if (this.indexOf(topKey) >= 0 && moved) {
      list.scrollTop += moved * ROW_HEIGHT;
      this.drawRows();
    }
    const { awaited } = this.extras;
    if (awaited && model.find(awaited.key)) this.reveal(awaited);
    else this.choose(this.chosen && (model.find(this.chosen.key) ?? this.chosen));
  }

  /** An open stream that the proxy has only counted gets its row once its whole connection is asked for. */
  canReveal(key, connectionKey) {
    return Boolean(this.model.find(key) ?? this.model.find(connectionKey)?.unlisted);
  }

  /** Shows this very row, whatever the filters were. Failing that, it says so and shows its connection. */
  reveal(target) {
    const { key, connectionKey } = target;
    const [row, connection] = [this.model.find(key), this.model.find(connectionKey)];
    this.clearFilters();
    if (row && this.folds.get(connectionKey) === "folded") this.folds.delete(connectionKey);
    if (row && !overlaps(row, this.span)) this.setRange(Infinity);
    if (!row && connection?.unlisted) this.setFold(connection, "whole");
    this.select(row ?? connection ?? null);
    this.extras.awaited = row ? null : target;
    this.choose(this.chosen);
    byId("timeline").scrollIntoView();
    byId("rows").focus({ preventScroll: true });
  }

  select(row) {
    this.choose(row);
    this.arrange();
    this.scrollToChosen();
  }

  setStale(stale) {
    if (stale === Boolean(this.stale)) return;
    this.stale = stale;
    if (this.model) this.show(this.model);
  }

  get method() {
    return byId("method").value.trim().toLowerCase();
  }

  currentSpan() {
    if (this.zoomed) return this.zoomed;
    const { start, end } = this.model;
    const length = Math.max(Math.min(end - start, this.lastSeconds), SHORTEST_SPAN);
    return { start: end - length * 1.01, end: end + length * 0.01 };
  }

  arrange() {
    const { model } = this;
    const { series, marks } = model.view;
    const places = new Map([...marks, ...model.connections.values()].map(({ place }) => [place.name, place.proxy]));
    const code = this.offer("code", "Any code", [...series, ...marks].flatMap((one) => one.codes ?? []));
    const place = this.offer("place", "Seen anywhere", model.places);
    const [sender, failures] = [byId("sender").value, byId("failures").checked];
    const filter = { method: this.method, code, sender, failures, place, proxyOfPlace: places.get(place) };
    this.span = this.currentSpan();
    this.filtered = Object.values(filter).some(Boolean);
    Object.assign(filter, this.span, { chosenKey: this.chosen?.key });
    const { rows, connections, streams } = chooseRows(model, filter, this.folds);
    Object.assign(this, { rows, anyConnection: connections > 0 });
    byId("place").hidden = model.places.size < 2;
    byId("sender").lastElementChild.hidden = marks.length > 0 && marks.every((mark) => mark.place.is_capture);
    byId("clear").hidden = !this.filtered;
    const kept = model.view.held < model.view.last && "Kept: ";
    fill(byId("shown"), kept, `${plural(connections, "connection")} · ${plural(streams, "stream")}`);
    fill(byId("caveats"), this.caveats().map((text) => el("li", text)));
    for (const [index, [, seconds]] of RANGES.entries()) {
      byId("ranges").children[index].ariaPressed = !this.zoomed && seconds === this.lastSeconds;
    }
    drawAxis(model, filter, this.width, this.filtered);
    this.drawRows();
  }

  /** Fills a menu, and returns what is picked in it. */
  offer(id, any, names) {
    const { value } = byId(id);
    const options = [...new Set([...names, value])].filter(Boolean).sort();
    fill(byId(id), new Option(any, ""), options.map((name) => Object.assign(el("option", name), { value: name })));
    return (byId(id).value = value);
  }

  /** What the rows do not show. */
  caveats() {
    const { view, live, openMethod } = this.model;
    const isOutside = ([first, last]) => first < this.span.start || last > this.span.end;
    const unasked = "Open streams are listed for the earlier method filter, so some are missing until updates go on.";
    return [
      view.series.some((one) => one.failure && one.cells.some(isOutside)) && "There are failures outside this range.",
      live && this.stale && openMethod !== this.method && unasked,
      ...view.thinned,
    ].filter(Boolean);
  }

  get width() {
    return this.printing ? PRINTED_AXIS_PIXELS : byId("axis").clientWidth;
  }

  drawRows() {
    const nothing = this.model.connections.size ? "No connection in this range." : "No connections.";
    const emptyText = !this.anyConnection && (this.filtered ? "Nothing matches these filters." : nothing);
    const { span, width, folds, stale, printing } = this;
    drawSheet(this.rows, this.model, { span, width, folds, stale, printing, emptyText, chosenKey: this.chosen?.key });
  }

  async choose(row) {
    if (row?.key !== this.chosen?.key) {
      this.extras = {};
      byId("detail").scrollTop = 0;
    }
    this.chosen = row;
    this.drawRows();
    if (!row?.marks) return drawDetail(null, this.extras);
    const gone = !this.model.find(row.key);
    drawDetail(row, this.extras, gone, this.stale);
    const [failure, call] = row.type === "lane" ? [] : reinjectable(row);
    const [frames, rule] = await Promise.all([
      row.live && !gone ? this.source.frames(row) : null,
      this.extras.rule ?? (failure ? this.source.rule(failure, call) : null),
    ]);
    if (this.chosen !== row) return;
    Object.assign(this.extras, { frames: frames ?? this.extras.frames, rule });
    drawDetail(row, this.extras, gone, this.stale);
  }

  /** Paper cannot scroll or unfold, so it gets every row and every card. */
  print(printing) {
    this.printing = printing;
    if (printing) this.closed = [...document.querySelectorAll("details:not([open], .event)")];
    for (const node of this.closed ?? []) node.open = printing;
    if (this.model) this.arrange();
  }

  indexOf(key) {
    return key ? this.rows.findIndex((row) => row.key === key) : -1;
  }

  moveTo(index) {
    const row = this.rows[Math.max(0, Math.min(this.rows.length - 1, index))];
    if (!row) return;
    this.choose(row);
    this.scrollToChosen();
  }

  scrollToChosen() {
    const list = byId("rows");
    const top = this.indexOf(this.chosen?.key) * ROW_HEIGHT;
    list.scrollTop = Math.max(Math.min(list.scrollTop, top), top + ROW_HEIGHT - list.clientHeight);
    this.drawRows();
  }

  setFold(connection, fold) {
    if (fold) this.folds.set(connection.key, fold);
    else this.folds.delete(connection.key);
    this.source.wantsChanged();
    this.arrange();
  }

  activate(row) {
    if (row.type === "connection") return this.setFold(row, this.folds.get(row.key) === "folded" ? null : "folded");
    if (row.type !== "more") return byId("detail").focus();
    const index = this.indexOf(row.key);
    this.setFold(row.connection, "whole");
    this.moveTo(index - 1);
  }

  setRange(seconds) {
    this.lastSeconds = seconds;
    this.zoomed = null;
    this.arrange();
  }

  zoomTo(start, end) {
    this.zoomed = { start, end: Math.max(end, start + SHORTEST_SPAN) };
    this.arrange();
  }

  /** Keeps the end of the chosen row in the middle. */
  zoomBy(factor) {
    const { start, end } = this.span;
    const middle = this.chosen?.end ?? (start + end) / 2;
    const half = ((end - start) * factor) / 2;
    if (2 * half >= this.model.end - this.model.start) this.setRange(Infinity);
    else this.zoomTo(middle - half, middle + half);
  }

  clearFilters() {
    for (const id of ["method", "code", "sender", "place"]) byId(id).value = "";
    byId("failures").checked = false;
    this.filtersChanged();
  }

  filtersChanged() {
    byId("rows").scrollTop = 0;
    this.source.wantsChanged();
    this.arrange();
  }

  bindControls() {
    for (const id of ["method", "code", "sender", "place", "failures"]) byId(id).oninput = () => this.filtersChanged();
    byId("clear").onclick = () => {
      this.clearFilters();
      byId("method").focus();
    };
    byId("method").onkeydown = ({ key }) => {
      if (key === "Enter") byId("rows").focus();
    };
    fill(
      byId("ranges"),
      RANGES.map(([name, seconds]) => el("button", { onclick: () => this.setRange(seconds) }, name)),
    );
    onAxisDrag((from, to) => {
      const { start, end } = this.span;
      this.zoomTo(start + from * (end - start), start + to * (end - start));
    });
    addEventListener("keydown", (press) => {
      if (press.key !== "/" || press.target.matches("input, select")) return;
      press.preventDefault();
      byId("method").focus();
    });
    onbeforeprint = () => this.print(true);
    onafterprint = () => this.print(false);
    new ResizeObserver(() => this.model && this.arrange()).observe(byId("rows"));
  }

  bindRows() {
    const list = byId("rows");
    list.onscroll = () => this.drawRows();
    // Not a click: a refresh between press and release can move the row.
    list.onmousedown = (press) => {
      const row = this.rows[press.target.closest(".row")?.dataset.index];
      if (!row || press.button) return;
      press.preventDefault();
      list.focus({ preventScroll: true, focusVisible: false });
      this.choose(row);
      if (row.type === "more" || press.target.matches(".twisty")) this.activate(row);
    };
    list.onkeydown = (press) => {
      const action = !(press.ctrlKey || press.metaKey || press.altKey) && this.keyActions()[press.key];
      if (!action) return;
      press.preventDefault();
      action();
    };
  }

  keyActions() {
    const index = this.indexOf(this.chosen?.key);
    const row = this.rows[index];
    const page = Math.floor(byId("rows").clientHeight / ROW_HEIGHT) - 1;
    const failed = (candidate) => candidate.type !== "lane" && candidate.marks?.some((mark) => mark.failure);
    const moveIfAny = (found) => found >= 0 && this.moveTo(found);
    const activate = () => row && this.activate(row);
    const fold = (how) => row?.type === "connection" && this.setFold(row, how);
    return {
      ArrowDown: () => this.moveTo(index + 1),
      ArrowUp: () => this.moveTo(index - 1),
      PageDown: () => this.moveTo(index + page),
      PageUp: () => this.moveTo(index - page),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(Infinity),
      ArrowLeft: () => (row?.connection ? this.moveTo(this.indexOf(row.connection.key)) : fold("folded")),
      ArrowRight: () => fold(this.folds.get(row?.key) === "folded" ? null : "whole"),
      Enter: activate,
      " ": activate,
      Escape: () => this.choose(null),
      n: () => moveIfAny(this.rows.findIndex((candidate, at) => at > index && failed(candidate))),
      p: () => moveIfAny(this.rows.findLastIndex((candidate, at) => at < index && failed(candidate))),
      "+": () => this.zoomBy(0.5),
      "=": () => this.zoomBy(0.5),
      "-": () => this.zoomBy(2),
      0: () => this.setRange(Infinity),
    };
  }
}
