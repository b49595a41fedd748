// Feeds the page from the admin API. It asks, and is never sent to: a hidden, paused or slow tab asks for nothing.

const POLL_MS = 1000;
const STATUS_MS = 3000;
const ANSWER_MS = 30000;
const BEHIND_SECONDS = 5;
const LISTED_CONNECTIONS = 100;
const LISTED_FINDINGS = 6;
const LISTED_LOADS = 20;
const MOST_RENEWALS = 5000;

class Unauthorized extends Error {}

class Live {
  constructor() {
    this.token = stored("sessionStorage", "h2scope token");
    this.wakers = new Set();
    this.grouping = "client";
    this.forget();
    this.timeline = new Timeline(this, 900);
    this.takeTokenFromAddress();
    this.bindControls();
    // Apart, so that a large answer does not put off the news that the proxy is gone.
    this.repeat(() => this.check(), 0);
    this.repeat(() => this.poll(), 4);
  }

  forget() {
    Object.assign(this, { marks: [], renewals: [], series: new Map(), tallies: new Map(), last: 0, lastRenewal: 0 });
  }

  /** A fragment never leaves the browser. It is removed, so that it is not copied with the address. */
  takeTokenFromAddress() {
    const given = /^#token=(.+)/.exec(location.hash)?.[1];
    if (!given) return;
    history.replaceState(null, "", location.pathname + location.search);
    this.useToken(new URLSearchParams(`token=${given.replaceAll("+", "%2B")}`).get("token"));
  }

  useToken(token) {
    this.token = stored("sessionStorage", "h2scope token", token.trim());
    this.locked = false;
    this.wantsChanged();
  }

  bindControls() {
    byId("pause").onclick = () => {
      this.paused = !this.paused;
      this.askingSince = null;
      byId("load").classList.toggle("held", this.paused);
      fill(byId("pause"), this.paused ? "Resume" : "Pause");
      this.showState();
      this.wantsChanged();
    };
    byId("sign-in").onsubmit = (submit) => {
      submit.preventDefault();
      this.useToken(byId("token").value);
      byId("token").value = "";
    };
    document.onvisibilitychange = () => this.wantsChanged();
    onhashchange = () => this.takeTokenFromAddress();
  }

  async get(path, patience = ANSWER_MS) {
    // A header holds bytes, so the token goes as UTF-8.
    const bytes = String.fromCharCode(...new TextEncoder().encode(this.token ?? ""));
    const headers = this.token ? { authorization: `Bearer ${bytes}` } : {};
    const answer = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(patience) });
    if (answer.status === 401) throw new Unauthorized();
    const body = await answer.json();
    if (!answer.ok) throw new Error(body.error);
    return body;
  }

  // A stream can end, and an event be forgotten, before the question arrives.
  async frames(stream) {
    if (this.paused && this.timeline.extras.frames) return null;
    return (await this.get(`connections/${stream.connection.id}/streams/${stream.id}`).catch(() => null))?.frames;
  }

  async rule(mark, call) {
    // Behind a paused page, a restarted proxy has given the number to another event.
    if ((await this.get("status").catch(() => null))?.started !== this.started) return null;
    return (await this.get(`history/${mark.serial}/rule?call=${call?.serial ?? 0}`).catch(() => null))?.rule;
  }

  wantsChanged() {
    for (const wake of this.wakers) wake();
  }

  /** The more an answer costs, the less often it is asked for. */
  async repeat(ask, restPerCost) {
    for (;;) {
      const began = performance.now();
      let wake;
      const woken = new Promise((resolve) => this.wakers.add((wake = resolve)));
      if (this.paused || this.locked || document.hidden) this.askingSince = null;
      else await ask();
      const rest = Math.max(POLL_MS, restPerCost * (performance.now() - began));
      const timer = setTimeout(wake, Math.min(rest, 10 * POLL_MS));
      await woken;
      clearTimeout(timer);
      this.wakers.delete(wake);
    }
  }

  async check() {
    const { token } = this;
    try {
      const before = this.status?.started;
      [this.status, this.silence] = [await this.get("status", STATUS_MS), null];
      this.askingSince ??= parseTime(this.status.time);
      if (before !== this.status.started) this.wantsChanged();
    } catch (error) {
      this.askingSince = null;
      if (!(error instanceof Unauthorized)) this.silence = error.name === "TimeoutError" ? "timed out" : error.message;
      else if (token === this.token) {
        this.locked = true;
        fill(byId("token-error"), token && "That is not this proxy's token.");
      }
    }
    this.showState();
  }

  async poll() {
    const { status } = this;
    if (!status || this.silence) return;
    if (this.started !== status.started) {
      // A sniff dates its start by its capture's clock, which it learns from the first packet.
      this.restartedAt = this.started && !this.awaitedPackets && status.started;
      this.started = status.started;
      this.forget();
      this.timeline.folds.clear();
      Object.assign(this.timeline, { chosen: null, extras: {} });
    }
    this.awaitedPackets = status.capture?.packets === 0;
    try {
      // In this order, a stream that ends meanwhile is in one answer or the other.
      const { method } = this.timeline;
      const open = { ...(await this.get(`connections?${this.selection()}`)), method, isCapture: Boolean(status.capture) };
      const [view, { rules }] = [await this.readView(status), await this.get("rules")];
      const top = await this.get(`top?by=${this.grouping}&rows=${LISTED_LOADS}`);
      if (view.started === this.started && !this.paused) this.draw(status, open, view, rules, top);
      this.trouble = null;
    } catch (error) {
      // Anything but a failure to get an answer is a bug in this page.
      if (error.inDrawing) reportError(error);
      this.trouble = error.message;
    }
    this.showState();
  }

  showState() {
    const shown = this.shownAt ? ` This is how it stood at ${dateTime(this.shownAt)} UTC.` : "";
    const isOld = (time) => this.status && parseTime(this.status.time) - time > BEHIND_SECONDS;
    // The time in which the page did not ask is no lag.
    const isBehind = isOld(this.shownAt) && this.askingSince && isOld(this.askingSince);
    const restart = this.restartedAt && `The proxy restarted at ${dateTime(parseTime(this.restartedAt))} UTC.`;
    const [, state, tone, notice] = [
      [this.locked, "locked", "plain"],
      [this.paused, "paused", "warn", `Updates are held.${shown}`],
      [this.silence, "offline", "bad", `h2scope does not answer (${this.silence}).${shown} Still trying.`],
      [isBehind, "behind", "warn", `The page lags behind the proxy (${this.trouble ?? "slow answers"}).${shown}`],
      [isOld(this.shownAt), "catching up", "plain", `A new picture is on its way.${shown}`],
      [!this.shownAt, "connecting", "plain"],
      [restart, "live, restarted", "warn", `${restart} Its earlier findings and events are only in its log.`],
      [true, "live", "good"],
    ].find(([holds]) => holds);
    fill(byId("state"), chip(state, tone));
    fill(byId("banner"), notice);
    byId("banner").hidden = !notice;
    byId("pause").hidden = this.locked;
    byId("main").hidden = this.locked || !this.shownAt;
    if (byId("sign-in").hidden === Boolean(this.locked)) {
      byId("sign-in").hidden = !this.locked;
      byId("token").focus();
    }
    this.timeline.setStale(Boolean(this.paused || this.silence));
  }

  selection() {
    const { model, folds, method, chosen } = this.timeline;
    const open = [...(model?.connections.values() ?? [])].filter((connection) => connection.open);
    const ids = (wanted) => open.filter(wanted).slice(-LISTED_CONNECTIONS).map(({ id }) => id).join(",");
    const also = ids(({ failed, key }) => failed || key === (chosen?.connection ?? chosen)?.key);
    const whole = ids(({ key }) => folds.get(key) === "whole");
    const bounds = { connections: LISTED_CONNECTIONS, streams: BRIEF_STREAMS, others: 1 };
    return new URLSearchParams({ ...bounds, method, also, whole });
  }

  async readView(status) {
    let view = await this.get(`view?after=${this.last}`);
    // The proxy's history is bounded. Starting over from it now and then bounds ours.
    if (this.marks.length + this.tallies.size > view.held + view.tallied + 5000) {
      view = await this.get("view");
      Object.assign(this, { marks: [], tallies: new Map() });
    }
    if (view.started !== this.started) return view;
    for (const series of view.series) this.series.set(series.id, series);
    for (const tally of view.tallies) this.tallies.set(tally.key, tally);
    Object.assign(this, { marks: this.marks.concat(view.marks), last: view.last });
    if (status.clusters.length) {
      const { renewals, last } = await this.get(`renewals?after=${this.lastRenewal}`);
      this.renewals = [...this.renewals, ...renewals.map((one) => renewalMark(one, status))].slice(-MOST_RENEWALS);
      this.lastRenewal = last;
    }
    const marks = [...this.marks, ...this.renewals].sort((a, b) => a.time - b.time);
    return { ...view, marks, series: [...this.series.values()], tallies: [...this.tallies.values()] };
  }

  draw(status, open, view, rules, top) {
    try {
      byId("main").hidden = false;
      const { capture } = status;
      const totals = [
        ["open connections", open.open_connections],
        status.uninspected_connections > 0 && ["not inspected", status.uninspected_connections, "warn"],
        ["open streams", open.open_streams],
        ["calls ended", view.calls],
        ["failed calls", view.all_failed_calls, "bad"],
        view.failed_connections > 0 && ["failed connections", view.failed_connections, "bad"],
        status.clusters.length === 1 && ["etcd term", status.clusters[0].term],
        capture?.gaps > 0 && ["gaps in the capture", capture.gaps, "warn"],
        capture?.dropped_packets > 0 && ["dropped packets", capture.dropped_packets, "warn"],
      ];
      drawHeader(status.proxy, status.listeners, totals, Boolean(capture));
      if (capture) drawCapture(capture);
      this.timeline.show(new Model(view, open));
      this.drawFindings(view.cards, status);
      drawRules(rules);
      this.drawLoad(top);
      this.shownAt = parseTime(open.time);
    } catch (error) {
      throw Object.assign(error, { inDrawing: true });
    }
  }

  /** Only the table that shows is asked for, since adding one up takes the proxy's time. */
  drawLoad(top) {
    const choose = (by) => {
      this.grouping = by;
      this.wantsChanged();
    };
    const card = loadCard("load", { tables: { [top.by]: top } }, top.by, choose);
    if (top.rows.length) byId("load").hidden = false;
    fill(byId("load"), card);
  }

  drawFindings(cards, status) {
    const withdrawn = cards.filter(({ finding }) => finding.withdrawn);
    const open = cards.filter(({ finding }) => finding.state === "open");
    const resolved = cards.filter(({ finding }) => finding.state !== "open" && !finding.withdrawn);
    const errors = open.filter(({ finding }) => finding.severity === "error").length;
    const counts = Object.entries({ open, resolved, withdrawn }).map(([how, { length }]) => length && `${length} ${how}`);
    const draw = (some) => findingCards(some, this.timeline, false);
    document.title = printable(`${errors ? `(${errors}) ` : ""}${status.proxy} · h2scope`);
    fill(byId("findings-count"), joined(counts));
    fill(
      byId("findings"),
      !open.length && this.calm(status),
      findingCards(open.slice(0, LISTED_FINDINGS), this.timeline, true),
      cardGroup("more", open.slice(LISTED_FINDINGS), false, draw),
      cardGroup("resolved", resolved, !open.length, draw),
      withdrawnGroup(withdrawn),
    );
  }

  /** What the lack of findings is worth. */
  calm({ connections, calls, calls_not_ok: notOk, calls_without_status: unknown = 0, listeners, capture }) {
    const unseen = [...this.timeline.model.connections.values()].filter(uninspected).length;
    const blind = `${plural(unseen, "connection")} could not be inspected, and any failure inside went unseen.`;
    const [, tone, text] = [
      [!connections && capture, "plain", "The capture has shown no TCP connection yet."],
      [!connections, "plain", `No traffic yet. Point a client at ${listeners[0]?.listen}.`],
      [unseen, "warn", `No open findings, but ${blind}`],
      [capture?.gaps || capture?.dropped_packets, "warn", "No open findings, but the capture has missed packets."],
      [notOk, "plain", `No open findings. Of ${plural(calls, "call")}, ${number(notOk)} did not end OK.`],
      [unknown, "plain", `No open findings. Of ${plural(calls, "call")}, ${number(unknown)} had no known status.`],
      [calls, "good", `No open findings in ${plural(calls, "call")}.`],
      [true, "plain", "No findings."],
    ].find(([holds]) => holds);
    return el(`p.card.calm.${tone}`, text);
  }
}

function renewalMark(renewal, { proxy }) {
  const [event, text] = [{ event: "renewal", ...renewal }, `${renewal.lease} · TTL ${renewal.ttl_s}s`];
  const where = { time: parseTime(renewal.time), connection: `${renewal.conn}`, place: { name: proxy, proxy } };
  return { serial: -renewal.number, event, ...where, shape: "renewal", tone: "good", title: "lease renewed", text };
}

bindTheme();
new Live();
