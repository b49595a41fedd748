// Times and quantities, written as the log and the rule files write them. Times are Unix seconds, shown in UTC.

function parseTime(text) {
  const fraction = /\.\d+/.exec(text)?.[0] ?? "";
  return Date.parse(text.replace(fraction, "")) / 1000 + Number(`0${fraction}`);
}

function isoTime(time) {
  // Cut and not rounded, as `explain` does it.
  return new Date(Math.floor(Math.round(time * 1e6) / 1000)).toISOString();
}

function clockTime(time, digits = 0) {
  return isoTime(time).slice(11, digits ? 20 + digits : 19);
}

function dateTime(time, digits = 0) {
  return `${isoTime(time).slice(0, 10)} ${clockTime(time, digits)}`;
}

/** Two RFC 3339 times. The second has a date only if it is another day's. */
function timeSpan(first, last, digits = 3) {
  const [from, to] = [first, last].map((time) => dateTime(parseTime(time), digits));
  return from === to ? from : `${from} to ${to.slice(0, 10) === from.slice(0, 10) ? to.slice(11) : to}`;
}

function duration(seconds) {
  const short = (value) => Number(value.toPrecision(3));
  if (seconds <= 0) return "0s";
  if (seconds < 0.001) return `${Math.round(seconds * 1e6)}µs`;
  if (seconds < 0.9995) return `${short(seconds * 1000)}ms`;
  if (seconds < 120) return `${short(seconds)}s`;
  const whole = Math.round(seconds);
  const parts = [
    [Math.floor(whole / 3600), "h"],
    [Math.floor(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  return parts.map(([count, unit]) => (count ? count + unit : "")).join("");
}

function size(bytes) {
  const [unit, scale] = [
    ["GiB", 2 ** 30],
    ["MiB", 2 ** 20],
    ["KiB", 2 ** 10],
  ].find(([, s]) => bytes >= s) ?? ["B", 1];
  return `${Number((bytes / scale).toFixed(1))} ${unit}`;
}

function number(count) {
  return count.toLocaleString("en-US");
}

function plural(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function joined(parts, separator = " · ") {
  return parts.filter(Boolean).join(separator);
}

/** `/etcdserverpb.KV/Range` is `KV/Range`. */
function shortMethod(method) {
  return method?.replace(/^\/[\w.]+\.(?=\w+\/[^/]+$)/, "") ?? "unknown method";
}

function bySender({ from, to }) {
  return from && `from ${senderName(from)}${to ? ` to ${to}` : ""}`;
}

function senderName(sender) {
  return sender === "proxy" ? "h2scope" : sender;
}
