// A sequence diagram: the client, h2scope and the upstream, and what passed between them.

const SILENCE_SECONDS = 1;
const MOST_STEPS = 8;

/** A step is {at, from, to, name, note, tone, held}, or {gap} with words to put between two others. */
function sequenceDiagram(steps, connection) {
  const party = (name, address) => el("div", el("b", name), el("span.dim", { title: address }, address));
  const { facts, place } = connection;
  const between = place.is_capture ? el("div") : party("h2scope", place.name);
  const parties = el("div.parties", party("client", facts.client), between, party("upstream", facts.upstream));
  return el(`figure.sequence${place.is_capture ? ".direct" : ""}`, parties, el("ol", steps.map(drawStep)));
}

function drawStep(step) {
  if (step.gap) return el("li.gap", el("span", step.gap));
  const to = step.held ? "proxy" : (step.to ?? (step.from === "client" ? "upstream" : "client"));
  const spoken = `${senderName(step.from)} to ${senderName(to)}: ${joined([step.name, step.note], ", ")}`;
  return el(
    `li.step.${step.tone ?? "normal"}`,
    { "data-from": step.from, "data-to": to, "aria-label": spoken },
    el("time", step.clock ?? `+${duration(step.at)}`),
    el("div.arrow", el("span.words", el("b", step.name), " ", el("span", step.note))),
  );
}

/** The stream's last frames. Its events add what a frame's header does not hold, such as a reset's code. */
function streamSteps(stream, known, liveFrames) {
  const frames = known.frames ?? liveFrames ?? [];
  const call = stream.call?.event;
  const resets = stream.marks.filter((mark) => mark.event.event === "rst_stream");
  const goaways = stream.connection.marks.filter((mark) => mark.event.event === "goaway");
  const firstFault = stream.marks.find((mark) => mark.event.event === "fault" && mark.failure);
  const steps = frames.map((frame) => {
    const time = stream.start + frame.at_s;
    const step = { at: frame.at_s, from: frame.from, to: frame.to, name: frame.type, note: frameNote(frame) };
    // Once a rule has acted, nothing says that a frame was passed on.
    step.held = frame.from !== "proxy" && firstFault && time >= firstFault.time - 1e-5;
    const mark = takeNearest({ RST_STREAM: resets, GOAWAY: goaways }[frame.type] ?? [], frame, time);
    if (mark) return { ...step, ...markStep(mark, stream), at: step.at };
    if (frame.from === "proxy") step.tone = "injected";
    else if (frame.type === "WINDOW_UPDATE") step.tone = "plain";
    const endsCall = frame.from !== "client" && frame.to !== "upstream" && frame.flags?.includes("END_STREAM");
    if (endsCall && call && ["trailers", "http", "end_stream"].includes(call.ended)) {
      return { ...step, note: `END_STREAM · ${stream.call.title}`, tone: call.routine ? step.tone : stream.call.tone };
    }
    return step;
  });
  // Frames keep the order in which they passed: many share one time. A reset that is not among them came later.
  steps.push(...resets.map((mark) => markStep(mark, stream)));
  if (call?.ended === "cut") {
    const how = stream.connection.ending?.codes[0];
    steps.push({ at: call.duration_s, from: call.from, name: "connection ends", note: how, tone: stream.call.tone });
  }
  const whole = frames[0]?.type === "HEADERS" && frames[0].from === "client";
  if (whole || !known.request) return withSilences(steps);
  return [{ gap: "earlier frames are not kept" }, ...withLastWords(steps, known)];
}

/** A quiet stream's frames are soon overwritten by its neighbours', but when each side last sent one is still known. */
function withLastWords(steps, known) {
  const age = known.duration_s ?? known.age_s;
  // A response that is only its ending has been silent since the call began, and had no earlier frame.
  const answered = known.response_started && (known.response.bytes > 0 || known.response.silence_s < age - 1e-5);
  const halves = [["client", known.request], answered && ["upstream", known.response]].filter(Boolean);
  const lost = halves
    .map(([from, half]) => ({
      at: age - half.silence_s,
      from,
      name: "last frame",
      note: `${plural(half.messages, "message")} in all`,
    }))
    .filter((step) => step.at < (steps[0]?.at ?? Infinity) - 1e-5)
    .sort((a, b) => a.at - b.at);
  // A silence counts only from when neither side sent any more.
  const split = lost.length === halves.length ? lost.length - 1 : lost.length;
  return [...lost.slice(0, split), ...withSilences([...lost.slice(split), ...steps])];
}

function connectionSteps(connection) {
  const inOrder = (a, b) => a.serial - b.serial;
  const own = connection.marks.filter(({ event }) => ["goaway", "connection_close"].includes(event.event));
  const resets = [...connection.streams.values()]
    .flatMap((stream) => stream.marks.filter(({ event }) => event.event === "rst_stream"))
    .sort(inOrder);
  const steps = [...own.slice(-MOST_STEPS), ...resets.slice(-MOST_STEPS)].sort(inOrder).map((mark) => {
    const step = markStep(mark, connection);
    return mark.event.stream ? { ...step, note: `${step.note} on ${mark.event.stream}` } : step;
  });
  const leftOut = own.length + resets.length - steps.length;
  return leftOut ? [{ gap: `${number(leftOut)} more are not drawn` }, ...steps] : steps;
}

function markStep({ event, time, tone, codes }, row) {
  const closes = event.event === "connection_close";
  const name = closes ? "connection ends" : event.event.toUpperCase();
  const note = closes ? codes[0] : joined([event.code, event.debug && `“${event.debug}”`], " ");
  const clock = row.hasAge ? undefined : clockTime(time);
  return { at: time - row.start, clock, from: event.from, to: event.to, name, note, tone };
}

/** Removes and returns the event that reports this frame. */
function takeNearest(marks, frame, time) {
  const reports = ({ event, time: at }) =>
    event.from === frame.from && (event.to ?? frame.to) === frame.to && Math.abs(at - time) < 0.002;
  const index = marks.findIndex(reports);
  return index < 0 ? null : marks.splice(index, 1)[0];
}

function frameNote(frame) {
  const flags = (frame.flags ?? []).filter((flag) => flag !== "END_HEADERS");
  return joined([["DATA", "HEADERS", "CONTINUATION"].includes(frame.type) && size(frame.length), ...flags]);
}

function withSilences(steps) {
  return steps.flatMap((step, index) => {
    const silence = index ? step.at - steps[index - 1].at : 0;
    return silence >= SILENCE_SECONDS ? [{ gap: `${duration(silence)} of silence` }, step] : [step];
  });
}
