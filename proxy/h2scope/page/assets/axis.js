// The time axis, with a histogram of the failures, and the legend. Both are drawn from the counts of all events.

const TICK_STEPS = [
  0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200,
  21600, 43200, 86400,
];
const TICK_PIXELS = 76;
const BIN_PIXELS = 6;
const LEGEND = [
  { shape: "status", tone: "bad", sort: "failed call" },
  { shape: "reset", tone: "bad", sort: "reset" },
  { shape: "goaway", tone: "warn", sort: "GOAWAY" },
  { shape: "close", tone: "plain", sort: "close" },
  { shape: "fault", tone: "injected", sort: "injected fault", rare: true },
  { shape: "status", tone: "bad", sort: "lost lease", rare: true },
  { shape: "leader", tone: "info", sort: "leader change", rare: true },
];

/** Where a time lies in the span that is shown, from 0 to 1. */
function position(time, span) {
  return Math.min(1, Math.max(0, (time - span.start) / (span.end - span.start)));
}

function percent(fraction) {
  return `${(fraction * 100).toFixed(3)}%`;
}

/** At least two, however narrow the axis is. */
function ticks(span, width) {
  const least = (span.end - span.start) / Math.max(width / TICK_PIXELS, 2.5);
  const step = TICK_STEPS.find((candidate) => candidate >= least) ?? Math.ceil(least / 86400) * 86400;
  const found = [];
  for (let index = Math.ceil(span.start / step); index * step <= span.end; index++) {
    const time = index * step;
    const label = step >= 21600 ? dateTime(time).slice(5, 16) : clockTime(time, step < 0.1 ? 3 : step < 1 ? 1 : 0);
    found.push({ left: percent(position(time, span)), label });
  }
  return found;
}

/** How many of a cell's events lie from `start` up to `end`. Only its first and last have known times. */
function share([first, last, count], start, end) {
  if (first >= start && last < end) return count;
  const edges = [first, last].filter((time) => time >= start && time < end).length;
  const inside = Math.max(0, Math.min(last, end) - Math.max(first, start));
  return inside && edges + ((count - 2) * inside) / (last - first);
}

function histogram(series, span, width) {
  const count = Math.max(1, Math.floor(width / BIN_PIXELS));
  const edge = (index) => span.start + (index * (span.end - span.start)) / count;
  const indexOf = (time) => Math.min(count - 1, Math.floor(position(time, span) * count));
  const bins = Array.from({ length: count }, () => ({ failures: 0, real: false }));
  for (const { cells, injected } of series.filter((one) => one.in_histogram)) {
    for (const cell of cells) {
      for (let index = Math.max(0, indexOf(cell[0]) - 1); index <= indexOf(cell[1]) + 1 && index < count; index++) {
        const failures = share(cell, edge(index), edge(index + 1));
        bins[index].failures += failures;
        bins[index].real ||= failures > 0 && !injected;
      }
    }
  }
  const most = Math.max(...bins.map((bin) => bin.failures));
  return bins.map(({ failures, real }, index) => {
    const style = { left: percent(index / count), height: `${3 + (17 * failures) / most}px` };
    const title = `${Number.isInteger(failures) ? "" : "about "}${plural(Math.ceil(failures), "failure")}`;
    return failures > 0 && el(`i.bin.${real ? "bad" : "injected"}`, { style, title, "data-count": failures });
  });
}

function drawAxis(model, filter, width, isFiltered) {
  const matches = (one) => placeMatches(one.place, filter) && methodMatches(one.method, filter);
  const series = model.view.series.filter((one) => matches(one) && markMatches(one, filter));
  const labels = ticks(filter, width).map(({ left, label }) => el("span.tick", { style: { left } }, label));
  fill(byId("axis"), labels, histogram(series, filter, width));
  const days = new Set([filter.start, filter.end].map((time) => isoTime(time).slice(0, 10)));
  fill(byId("zone"), filter.end > 1 && `${[...days].join(" to ")} UTC`);
  const entry = (kind) => {
    const cells = series.filter((one) => one.sort === kind.sort).flatMap((one) => one.cells);
    const count = cells.reduce((sum, cell) => sum + share(cell, filter.start, filter.end), 0);
    const isExact = cells.every((cell) => cell[2] <= 2 || [0, cell[2]].includes(share(cell, filter.start, filter.end)));
    const hedge = isFiltered && model.view.is_lumped ? "at least " : isExact ? "" : "about ";
    return (count > 0 || !kind.rare) && el("span", markIcon(kind), hedge + plural(Math.round(count), kind.sort));
  };
  const renewals = model.view.marks.some((mark) => mark.shape === "renewal");
  fill(
    byId("legend"),
    el("span", isFiltered ? "Matching, in this range:" : "In this range:"),
    LEGEND.map(entry),
    renewals && el("span", markIcon({ shape: "renewal", tone: "good" }), "sampled renewals"),
    model.view.counted_twice && !filter.place && el("span", "what was seen at two places counts twice"),
    el("span.hint", "grey is routine"),
  );
}

/** Calls `zoom(from, to)`, with fractions of the axis, when the reader drags across it. */
function onAxisDrag(zoom) {
  const axis = byId("axis");
  const at = (pointer) => {
    const box = axis.getBoundingClientRect();
    return position(pointer.clientX, { start: box.left, end: box.right });
  };
  axis.onpointerdown = (down) => {
    const from = at(down);
    const brush = el("i.brush");
    axis.setPointerCapture(down.pointerId);
    axis.onpointermove = (move) => {
      const to = at(move);
      Object.assign(brush.style, { left: percent(Math.min(from, to)), width: percent(Math.abs(to - from)) });
      axis.append(brush);
    };
    axis.onlostpointercapture = (up) => {
      axis.onpointermove = null;
      brush.remove();
      const to = at(up);
      if (Math.abs(to - from) > 0.01) zoom(Math.min(from, to), Math.max(from, to));
    };
  };
}
