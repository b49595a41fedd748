// The top of the page: which proxy this is, its totals, its armed rules, and the theme.

const MOST_LISTENERS = 4;

/** A capture's listeners are the servers that it has seen, and nothing stands in front of them. */
function drawHeader(name, listeners, totals, isCapture = false) {
  const route = (one) => (isCapture ? "" : ` ${one.listen} → ${one.upstream}`);
  const line = (one) => [el("b", one.name), route(one)];
  const rest = listeners.slice(MOST_LISTENERS).map((one) => `${one.name}${route(one)}`);
  const total = ([label, n, tone]) => el("div", el("dt", label), el(`dd.${(n && tone) || "normal"}`, number(n)));
  fill(byId("name"), name);
  fill(
    byId("listeners"),
    listeners.slice(0, MOST_LISTENERS).map((one) => el("span", line(one))),
    rest.length > 0 && el("span", { title: rest.join("; ") }, `and ${rest.length} more`),
  );
  fill(byId("totals"), totals.filter(Boolean).map(total));
}

const NOTABLE_SILENCE = 5;

function drawCapture({ name, packets, silence_s: silence, notes }) {
  const quiet = packets > 0 && silence >= NOTABLE_SILENCE && `none for ${duration(Math.floor(silence))}`;
  fill(
    byId("scope"),
    el("p.dim", joined([`Following the capture in ${name}`, plural(packets, "packet"), quiet])),
    notes.length > 0 && list("ul.notes", notes),
  );
}

function table(columns, rows) {
  return el("table", el("thead", el("tr", columns.map((name) => el("th", { scope: "col" }, name)))), el("tbody", rows));
}

function drawRules(rules) {
  const columns = ["Rule", "Does", "At", "State", "Matched", "Fired", "Expires", "From", "Note"];
  const cells = (rule) => [
    el("b", rule.name),
    joined([rule.faults.join(", "), rule.dry_run && "dry run"]),
    rule.at,
    rule.state,
    number(rule.matched),
    number(rule.fired),
    rule.expires_in_s == null ? "never" : `in ${duration(Math.ceil(rule.expires_in_s))}`,
    rule.source,
    rule.note,
  ];
  const rows = rules.map((rule) => el("tr", { "data-key": rule.name }, cells(rule).map((cell) => el("td", cell))));
  const inState = (...states) => rules.filter((rule) => states.includes(rule.state)).length;
  const [armed, spent] = [inState("live", "waiting"), inState("spent")];
  const fired = rules.reduce((sum, rule) => sum + rule.fired, 0);
  const summary = [
    markIcon({ shape: "fault", tone: "injected" }),
    el("b", joined([`${plural(armed, "rule")} armed`, spent && `${spent} spent`])),
    rules.some((rule) => rule.note) && chip("cannot see its traffic", "warn"),
    el("span.dim", `fired ${plural(fired, "time")} · ${rules.map((rule) => rule.name).join(", ")}`),
  ];
  byId("rules").hidden = !rules.length;
  fill(byId("rules"), foldable(".card.armed", "rules", false, summary, el("div.scrolls", table(columns, rows))));
}

/** Storage can be forbidden, as it is for some files and frames. */
function stored(storage, key, value) {
  try {
    if (value !== undefined) window[storage].setItem(key, value);
    return window[storage].getItem(key);
  } catch {
    return value ?? null;
  }
}

function bindTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  let picked = stored("localStorage", "h2scope theme");
  const isDark = () => (picked ? picked === "dark" : system.matches);
  const apply = () => {
    document.documentElement.dataset.theme = isDark() ? "dark" : "light";
    fill(byId("theme"), isDark() ? "Light" : "Dark");
  };
  byId("theme").onclick = () => {
    picked = stored("localStorage", "h2scope theme", isDark() ? "light" : "dark");
    apply();
  };
  system.onchange = apply;
  apply();
}
