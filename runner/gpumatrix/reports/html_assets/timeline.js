// A track for each GPU: its tests as bars, and their memory under them.

const MEMORY_HEIGHT = 44;
const AXIS_HEIGHT = 20;

const allTracks = once(() => {
  const tracks = new Map();
  function add(result, { outcome, start = 0, ms = 0, gpus: set = 0, worker = 0, peak = 0, crowded }, again) {
    const { target } = cellOf(result);
    const uuids = report.gpuSets[set];
    if (!uuids.length && cellOf(result).gpus.length) return; // it was settled without running
    for (const key of uuids.length ? uuids : [target]) {
      if (!tracks.has(key)) tracks.set(key, { gpu: gpus.get(key), targets: new Set(), bars: [] });
      tracks.get(key).targets.add(target);
      tracks.get(key).bars.push({
        result,
        outcome: crowded && outcome !== "passed" ? "crowded" : outcome,
        again,
        start,
        end: start + ms,
        ms,
        peak,
        worker: worker * report.cells.length + report.cell[result],
      });
    }
  }
  for (let result = 0; result < resultCount; result++) {
    const { tries } = moreOf(result);
    const [start, ms, worker, peak] = [
      report.start[result],
      report.ms[result],
      report.worker[result],
      report.peak[result],
    ];
    const waived = outcomeOf(result) === "waived" && { outcome: "waived" };
    if (tries) tries.forEach((tried, at) => add(result, { ...tried, ...(RED.has(tried.outcome) && waived) }, at > 0));
    else if (start !== null)
      add(result, { outcome: outcomeOf(result), start, ms, gpus: report.gpuSet[result], worker, peak });
  }
  return [...tracks.values()].map(laidOut);
});

function laidOut(track) {
  const { bars } = track;
  // A result reaches the host a little after its test ended, so one worker's tests can seem to overlap.
  const nextStart = new Map();
  for (const bar of bars.sort((one, other) => one.end - other.end).toReversed()) {
    bar.end = Math.min(bar.end, nextStart.get(bar.worker) ?? Infinity);
    bar.start = bar.end - bar.ms;
    nextStart.set(bar.worker, bar.start);
  }
  bars.sort((one, other) => one.start - other.start);
  const laneEnds = [];
  const from = bars[0].start;
  const gaps = [];
  let [to, busy, last] = [from, 0, bars[0]];
  for (const bar of bars) {
    if (bar.start > to) gaps.push({ start: to, end: bar.start, before: last, after: bar });
    if (bar.end >= to) last = bar;
    const free = laneEnds.findIndex((end) => end <= bar.start);
    bar.lane = free < 0 ? laneEnds.length : free;
    laneEnds[bar.lane] = bar.end;
    busy += Math.max(0, bar.end - Math.max(to, bar.start));
    to = Math.max(to, bar.end);
  }
  const steps = bars
    .filter((bar) => bar.peak && bar.ms)
    .flatMap((bar) => [
      [bar.start, bar.peak],
      [bar.end, -bar.peak],
    ]);
  steps.sort((one, other) => one[0] - other[0] || one[1] - other[1]);
  return { ...track, from, to: Math.max(to, from + 1), busy, lanes: laneEnds.length, steps, gaps };
}

function describeGap({ start, end, before, after }) {
  const [ended, begun] = [before, after].map((bar) => cellOf(bar.result));
  const name = (cell) => (ended.target === begun.target ? cell.group : `${cell.target}/${cell.group}`);
  const when =
    (ended !== begun && `between ${name(ended)} and ${name(begun)}`) ||
    (after.again && "before a retry") ||
    { crashed: "after a crash", timeout: "after a timeout" }[before.outcome];
  return `${duration(end - start)} ${when || "between tests"}`;
}

// The tracks share one stretch of time, which is counted from the start of each.
function timeline(tracks) {
  const longest = tracks.reduce((most, track) => Math.max(most, track.to - track.from), 0);
  const scale = {
    start: 0,
    span: longest,
    show(start, span) {
      scale.span = Math.min(Math.max(span, 1), longest);
      scale.start = Math.max(0, Math.min(start, longest - scale.span));
      element.querySelectorAll("canvas").forEach((canvas) => canvas.dispatchEvent(new Event("redraw")));
    },
  };
  const element = h("div", list("div", tracks, (track) => trackCard(track, scale), 16));
  return keep(element, () => [scale.start, scale.span], (shown) => scale.show(...shown));
}

function trackCard(track, scale) {
  const { gpu, bars, lanes, steps, gaps } = track;
  const laneHeight = Math.max(4, Math.min(22, Math.floor(220 / lanes)));
  const barsHeight = lanes * laneHeight;
  const height = barsHeight + (steps.length ? MEMORY_HEIGHT + 8 : 0) + AXIS_HEIGHT;
  const name = gpu ? modelOf(gpu) : "No GPU";
  let from, to, picked, drag;

  const readout = h("p.small.readout", { "aria-live": "polite" });
  const label = `${name}: ${plural(bars.length, "attempt")} over time. Arrow keys pick a test, and Enter opens it.`;
  const canvas = h("canvas", {
    tabindex: 0,
    role: "img",
    "aria-label": label,
    onkeydown,
    onpointerdown,
    onpointermove,
    onpointerup,
    onpointerleave,
  });
  canvas.style.height = `${height}px`;
  const x = (time) => ((time - from) / (to - from)) * canvas.clientWidth;
  const timeAt = (offset) => from + (offset / canvas.clientWidth) * (to - from);

  function draw() {
    const width = canvas.clientWidth;
    [from, to] = [track.from + scale.start, track.from + scale.start + scale.span];
    if (!width) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(canvas);
    const colours = Object.fromEntries(
      ["good", "bad", "warn", "odd", "quiet", "line", "ink", "card", "accent"].map((key) => [
        key,
        style.getPropertyValue(`--${key}`),
      ]),
    );
    const view = { pen, colours, width, from, to, x: (time) => ((time - from) / (to - from)) * width };
    pen.font = `11px ${style.fontFamily}`;
    pen.textBaseline = "middle";
    drawAxis(view, track.from, height - AXIS_HEIGHT);
    drawGaps(view, gaps, track.to, barsHeight);
    drawBars(view, bars, laneHeight);
    if (steps.length) drawMemory(view, steps, gpu?.memory_mib, barsHeight + 8);
    pen.strokeStyle = colours.ink;
    if (picked)
      pen.strokeRect(
        x(picked.start),
        picked.lane * laneHeight + 0.5,
        Math.max(2, x(picked.end) - x(picked.start)),
        laneHeight - 2,
      );
    pen.globalAlpha = 0.25;
    pen.fillStyle = colours.accent;
    if (drag) pen.fillRect(drag.from, 0, drag.to - drag.from, height - AXIS_HEIGHT);
  }

  function pick(bar, time) {
    const gap = !bar && gaps.find((each) => each.start <= time && time <= each.end);
    const outcome = bar?.outcome === "crowded" ? "failed beside other tests, which does not count" : bar?.outcome;
    const next = gap && cellOf(gap.after.result) !== cellOf(gap.before.result) && cellOf(gap.after.result);
    readout.textContent = dotted(
      ...(bar ? [idOf(bar.result), outcome, duration(bar.ms), bar.peak && memory(bar.peak)] : []),
      gap && `No test ran for ${describeGap(gap)}`,
      next?.time_words && `${next.group}: ${next.time_words}`,
    );
    if (bar === picked) return;
    picked = bar;
    draw();
  }

  const show = (start, span) => scale.show(start - track.from, span);

  function zoom(factor) {
    const span = (to - from) * factor;
    show((picked ? picked.start + picked.end : from + to) / 2 - span / 2, span);
  }

  function barAt({ offsetX, offsetY }) {
    const [lane, early, late] = [Math.floor(offsetY / laneHeight), timeAt(offsetX - 2), timeAt(offsetX + 2)];
    const near = bars.filter((bar) => bar.lane === lane && bar.start <= late && bar.end >= early);
    return near.find((bar) => RED.has(bar.outcome)) ?? near[0] ?? null;
  }

  function onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) {
      pick(bars[Math.max(0, Math.min(bars.length - 1, bars.indexOf(picked) + step))]);
      if (picked.end < from || picked.start > to) zoom(1);
    } else if (event.key === "Enter" && picked) go(resultAddress(picked.result));
    else return;
    event.preventDefault();
  }

  function onpointerdown(event) {
    drag = { from: event.offsetX, to: event.offsetX };
    canvas.setPointerCapture(event.pointerId);
  }

  function onpointermove(event) {
    if (!drag) return pick(barAt(event), timeAt(event.offsetX));
    drag.to = event.offsetX;
    draw();
  }

  function onpointerup(event) {
    if (!drag) return;
    const [left, right] = [Math.min(drag.from, drag.to), Math.max(drag.from, drag.to)];
    drag = null;
    if (right - left > 5) show(timeAt(left), timeAt(right) - timeAt(left));
    else if (barAt(event)) go(resultAddress(barAt(event).result));
  }

  function onpointerleave() {
    drag = null;
    pick(null);
  }

  new ResizeObserver(draw).observe(canvas);
  canvas.addEventListener("redraw", draw);
  const span = track.to - track.from;
  const facts = dotted(
    [...track.targets].join(", "),
    gpu?.host,
    gpu?.uuid.slice(0, 12),
    `a test was running for ${Math.round((100 * track.busy) / span)}% of ${duration(span)}`,
  );
  const button = (words, sign, factor) =>
    h("button", { type: "button", "aria-label": words, title: words, onclick: () => zoom(factor) }, sign);
  const buttons = h(
    "span.zoom",
    button("Zoom in", "+", 0.5),
    button("Zoom out", "−", 2),
    button("Show all", "All", 1e12),
  );
  return h("div.card.padded.track", h("div.head", h("h3", name), h("span.small", facts), buttons), canvas, readout);
}

function drawAxis({ pen, colours, width, from, to, x }, origin, bottom) {
  const least = ((to - from) * 90) / width;
  const steps = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 12e4, 3e5, 6e5, 18e5];
  const step = steps.find((each) => each >= least) ?? Math.ceil(least / 36e5) * 36e5;
  for (let time = Math.ceil((from - origin) / step) * step; time <= to - origin; time += step) {
    pen.fillStyle = colours.line;
    pen.fillRect(Math.round(x(origin + time)), 0, 1, bottom + 4);
    pen.fillStyle = colours.quiet;
    const words = step < 1000 || time < 60_000 ? `${time / 1000}s` : duration(time);
    if (x(origin + time) + pen.measureText(words).width < width) pen.fillText(words, x(origin + time), bottom + 12);
  }
}

function drawGaps({ pen, colours, width, x }, gaps, end, height) {
  function label(left, right, ...choices) {
    const words = choices.find((each) => pen.measureText(each).width <= right - left - 6);
    if (words) pen.fillText(words, (left + right - pen.measureText(words).width) / 2, height / 2);
  }
  pen.fillStyle = colours.quiet;
  for (const gap of gaps) {
    const [left, right] = [Math.max(0, x(gap.start)), Math.min(width, x(gap.end))];
    if (right - left < 4) continue;
    pen.globalAlpha = 0.12;
    pen.fillRect(left, 0, right - left - 1, height - 1);
    pen.globalAlpha = 1;
    const time = duration(gap.end - gap.start);
    label(left, right, describeGap(gap), `no test for ${time}`, time);
  }
  label(Math.max(0, x(end)), width, "no more tests");
}

function drawBars({ pen, colours, width, from, to, x }, bars, laneHeight) {
  const visible = bars.filter((bar) => bar.end >= from && bar.start <= to);
  // Failures go on top, where a crowd of passes cannot cover them.
  for (const red of [false, true]) {
    const paintedTo = [];
    for (const bar of visible) {
      if (RED.has(bar.outcome) !== red || x(bar.end) < paintedTo[bar.lane]) continue;
      const left = Math.min(Math.max(0, x(bar.start)), width - 3);
      const size = Math.max(red ? 3 : 1, Math.min(width, x(bar.end)) - left - 1);
      const [top, inset] = [bar.lane * laneHeight, red ? 0 : Math.floor(laneHeight / 8)];
      paintedTo[bar.lane] = left + size;
      pen.fillStyle = colours[toneOf(bar.outcome)];
      pen.globalAlpha = red ? 1 : 0.4;
      pen.fillRect(left, top + inset, size, laneHeight - 1 - 2 * inset);
      pen.globalAlpha = 1;
      const room = Math.floor((size - 6) / 6.5);
      if (laneHeight >= 14 && room >= (red ? 1 : 6)) {
        const words =
          (red ? "× " : "") +
          idOf(bar.result)
            .split("::")
            .at(-1)
            .replace(/^test_/, "");
        pen.fillStyle = red ? colours.card : colours.ink;
        pen.fillText(
          words.length > room && room > 2 ? `${words.slice(0, room - 1)}…` : words.slice(0, room),
          left + 4,
          top + laneHeight / 2,
          size - 6,
        );
      }
    }
  }
}

function drawMemory({ pen, colours, width, x }, steps, capacity, top) {
  const columns = new Float64Array(Math.ceil(width));
  let [held, most] = [0, 0];
  steps.forEach(([time, change], at) => {
    held += change;
    most = Math.max(most, held);
    const end = Math.min(columns.length, x(steps[at + 1]?.[0] ?? time));
    for (let column = Math.max(0, Math.floor(x(time))); column < end; column++)
      columns[column] = Math.max(columns[column], held);
  });
  const full = Math.max(most, capacity ?? 0);
  pen.fillStyle = colours.accent;
  pen.globalAlpha = 0.07;
  pen.fillRect(0, top, width, MEMORY_HEIGHT);
  pen.globalAlpha = 0.45;
  columns.forEach((mib, column) => pen.fillRect(column, top + MEMORY_HEIGHT, 1, (-MEMORY_HEIGHT * mib) / full));
  pen.globalAlpha = 1;
  pen.fillStyle = colours.ink;
  pen.fillText(`Memory: up to ${memory(most)}${capacity ? ` of ${memory(capacity)}` : ""}`, 4, top + 9);
}
