"use strict";
// Text from a run enters the page only through `make`, as text nodes.
const { runs, reload } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888"];
const USUAL = ["reward/mean", "val/reward/mean", "loss", "val/loss", "accuracy", "entropy", "kl", "grad_norm",
  "response/length", "response/truncated", "logprob_gap/mean", "staleness/mean", "critic/explained_variance", "time/step"];
const PHASES = { generate: "waiting for episodes", train: "training", sync: "weight sync", val: "validation" };
const GROUPS_A_PAGE = 20;
const byId = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const isNumber = (value) => typeof value === "number";
const figure = (x) => (!isNumber(x) ? "–" : x && Math.abs(x) < 1e-3 ? x.toExponential(1) : String(+x.toPrecision(Math.abs(x) < 1e3 ? 3 : 6)));
const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const series = (run, name) => run.metrics.filter((line) => isNumber(line[name])).map((line) => [line.step, line[name]]);
const total = (run, name) => series(run, name).reduce((sum, [, value]) => sum + value, 0);

function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "line", "text", "polyline", "circle"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const swatch = (index) => make("span", { class: "swatch", style: `background: ${colour(index)}` });
const label = (run) => make("span", {}, swatch(runs.indexOf(run)), run.name);
const row = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));

function showSummary() {
  const names = USUAL.slice(0, 4).filter((name) => runs.some((run) => series(run, name).length));
  const change = (points) => (points.length ? `${figure(points[0][1])} → ${figure(points.at(-1)[1])}` : "–");
  byId("summary").append(
    row("th", ["Run", "Model", "Steps", ...names]),
    ...runs.map((run) => row("td", [label(run), text(run.settings["model.path"]), run.metrics.at(-1)?.step ?? "none yet",
      ...names.map((name) => change(series(run, name)))])));
}

function ticks(low, high, least = 0) {
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const size = Math.max([1, 2, 5, 10].find((factor) => factor * power >= rough) * power, least), first = Math.ceil(low / size);
  return Array.from({ length: Math.min(Math.floor(high / size + 1e-9) - first + 1, 9) }, (_, index) => (first + index) * size);
}

function chart(name) {
  const lines = runs.map((run) => series(run, name)), points = lines.flat();
  const range = (axis) => points.reduce(([a, b], p) => [Math.min(a, p[axis]), Math.max(b, p[axis])], [Infinity, -Infinity]);
  const last = Math.max(range(0)[1], 1), [least, most] = range(1);
  const margin = (most - least) / 20 || Math.abs(most) / 10 || 1, low = least - margin, high = most + margin;
  const x = (step) => 44 + (246 * step) / last, y = (value) => 140 - (134 * (value - low)) / (high - low);
  const reading = make("span", { class: "dim" }), svg = make("svg", { viewBox: "0 0 300 160", role: "img", "aria-label": name });
  for (const tick of ticks(low, high)) {
    svg.append(make("line", { x1: 44, x2: 290, y1: y(tick), y2: y(tick) }), make("text", { x: 40, y: y(tick) + 3, "text-anchor": "end" }, figure(tick)));
  }
  for (const tick of ticks(0, last, 1)) svg.append(make("text", { x: x(tick), y: 155, "text-anchor": "middle" }, String(tick)));
  lines.forEach((line, index) => {
    const path = line.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
    svg.append(make("polyline", { points: path, fill: "none", stroke: colour(index), "stroke-width": 1.5 }));
    if (line.length < 30) svg.append(...line.map(([step, value]) => make("circle", { cx: x(step), cy: y(value), r: 2, fill: colour(index) })));
  });
  svg.onmousemove = (event) => {
    const box = svg.getBoundingClientRect(), at = ((((event.clientX - box.left) / box.width) * 300 - 44) / 246) * last;
    const step = points.reduce((best, [own]) => (Math.abs(own - at) < Math.abs(best - at) ? own : best), Infinity);
    reading.textContent = ` step ${step}: ${lines.map((line) => figure(line.find(([own]) => own === step)?.[1])).join(" / ")}`;
  };
  svg.onmouseleave = () => (reading.textContent = "");
  return make("div", { class: "chart" }, make("h3", {}, name, reading), svg);
}

function showCharts() {
  const known = new Set(runs.flatMap((run) => run.metrics.flatMap((line) => Object.keys(line).filter((name) => isNumber(line[name])))));
  const wanted = byId("metric").value.trim();
  const names = wanted ? [...known].filter((name) => name !== "step" && name.includes(wanted.replace("*", ""))).sort() : USUAL.filter((name) => known.has(name));
  byId("charts").replaceChildren(...(names.length ? names.map(chart) : ["No metric matches yet."]));
}

function showTime() {
  const parts = runs.map((run) => {
    const steps = series(run, "time/step").length || 1, isBeside = run.settings["algorithm.max_staleness"] > 0;
    const seconds = Object.keys(PHASES).map((phase) => (phase === "val" && isBeside ? 0 : total(run, `time/${phase}`) / steps));
    return [...seconds, Math.max(total(run, "time/step") / steps - seconds[0] - seconds[1] - seconds[2], 0)];
  });
  const sums = parts.map((seconds) => seconds.reduce((a, b) => a + b)), names = [...Object.values(PHASES), "other"];
  byId("phases").append(...runs.map((run, index) => make("div", {},
    make("h3", {}, label(run), make("span", { class: "dim" }, ` ${figure(sums[index])} s a step`)),
    make("div", { class: "bar" }, parts[index].map((seconds, phase) =>
      make("div", { title: names[phase], style: `width: ${(100 * seconds) / Math.max(...sums)}%; background: ${colour(phase + 2)}` }))),
    make("div", { class: "legend" }, parts[index].map((seconds, phase) => seconds > 0 &&
      make("span", {}, swatch(phase + 2), `${names[phase]} ${figure(seconds)} s (${Math.round((100 * seconds) / sums[index])}%)`))))));
}

const picture = (run, key) => (run.images[key] ? make("img", { src: `data:image/jpeg;base64,${run.images[key]}`, alt: "image" }) : "[image]");

function turn(run, message) {
  const parts = Array.isArray(message.content) ? message.content : [{ text: message.content }];
  const call = (each) => make("pre", { class: "call" }, `calls ${text((each.function ?? each).name)} with ${text((each.function ?? each).arguments)}`);
  return make("div", { class: `turn ${["assistant", "tool"].includes(message.role) ? message.role : ""}` },
    make("span", { class: "dim" }, text(message.role)),
    message.reasoning_content && make("pre", { class: "dim" }, text(message.reasoning_content)),
    parts.map((part) => ((part.image ?? part.video)?.key ? picture(run, (part.image ?? part.video).key) : part.text && make("pre", {}, text(part.text)))),
    (message.tool_calls ?? []).map(call));
}

function episode(run, line) {
  const facts = Object.entries(line.parts ?? {}).map(([name, value]) => `${name} ${figure(value)}`);
  if (line.finish_reason === "length") facts.push("ran out of tokens");
  return make("details", { class: "episode" },
    make("summary", {}, make("span", { class: isNumber(line.reward) ? "reward" : "reward failed" }, isNumber(line.reward) ? figure(line.reward) : "failed"),
      make("span", { class: "start" }, line.response.slice(0, 200))),
    make("div", { class: "dim" }, facts.join(" · ")),
    line.messages ? line.messages.map((message) => turn(run, message)) : make("pre", {}, line.response),
    line.error && make("pre", { class: "error" }, line.error));
}

function group(run, lines) {
  const [first] = lines, answer = first.answer ?? null;
  return make("div", { class: "group" },
    make("h3", { class: "dim" }, `${first.split} ${first.step} · ${first.origin}`),
    (first.images ?? []).slice(0, first.prompt_images).map((key) => picture(run, key)),
    make("pre", { class: "prompt" }, text(first.prompt)),
    answer !== null && make("pre", { class: "dim prompt" }, `answer: ${text(answer)}`),
    lines.map((line) => episode(run, line)));
}

function column(run) {
  const [step, search, least, most, order] = ["step", "search", "least", "most", "order"].map((id) => byId(id).value);
  const has = (line) => [line.prompt, line.response, line.origin].some((each) => text(each ?? "").toLowerCase().includes(search.toLowerCase()));
  const within = (reward) => (!least && !most) || (isNumber(reward) && !(least && reward < +least) && !(most && reward > +most));
  const lines = run.episodes.filter((line) => (!step || `${line.split} ${line.step}` === step) && within(line.reward) && (!search || has(line)));
  if (order) lines.sort((a, b) => order * ((a.reward ?? -1e30) - (b.reward ?? -1e30)));
  const groups = new Map();
  for (const line of lines) {
    const key = `${line.split} ${line.step} ${line.origin}`;
    groups.has(key) ? groups.get(key).push(line) : groups.set(key, [line]);
  }
  const left = [...groups.values()], more = make("button", {}, "More");
  const note = ` ${lines.length} episodes${run.skipped ? ` (${run.skipped} more steps are in its samples/)` : ""}`;
  const node = make("div", {}, make("h3", {}, label(run), make("span", { class: "dim" }, note)), more);
  more.onclick = () => {
    more.before(...left.splice(0, GROUPS_A_PAGE).map((own) => group(run, own)));
    more.hidden = !left.length;
  };
  more.onclick();
  return node;
}

const showEpisodes = () => byId("columns").replaceChildren(...runs.map(column));

function showSettings() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))], values = (key) => runs.map((run) => text(run.settings[key] ?? null));
  const table = (own) => make("table", {}, row("th", ["Key", ...runs.map(label)]), own.map((key) => row("td", [key, ...values(key)])));
  const differing = keys.filter((key) => new Set(values(key)).size > 1);
  byId("keys").append(differing.length ? table(differing) : "", make("details", {}, make("summary", {}, "All keys"), table(keys)));
}

const steps = [...new Set(runs.flatMap((run) => run.episodes.map((line) => `${line.split} ${line.step}`)))];
steps.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
byId("step").append(make("option", { value: "" }, "all"), ...steps.map((step) => make("option", {}, step)));
byId("step").value = steps.findLast((step) => step.startsWith("train")) ?? steps.at(-1) ?? "";
// What the reader has chosen outlives a reload, in the tab's own history.
const choices = { ...history.state };
for (const control of document.querySelectorAll("input, select")) {
  control.value = choices[control.id] ?? control.value;
  control.oninput = () => {
    history.replaceState(Object.assign(choices, { [control.id]: control.value }), "");
    (control.id === "metric" ? showCharts : showEpisodes)();
  };
}
document.title = `${runs.map((run) => run.name).join(", ")} · rlcore`;
[showSummary, showCharts, showTime, showEpisodes, showSettings].forEach((show) => show());
if (reload) setInterval(() => document.querySelector("details[open], input:focus") || location.reload(), 1000 * reload);
