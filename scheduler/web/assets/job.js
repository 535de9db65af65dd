// One job: its charts, tasks, files and log, and the two things that can be done to it.
import { get, now, post } from "./api.js";
import { chartGrid, summarise } from "./charts.js";
import { badge, bar, card, h, render, table, tile } from "./dom.js";
import * as format from "./format.js";
import { hasEnded, runTime } from "./jobs.js";
import { logCard } from "./log.js";

const PHASES = ["data", "compute", "network"];
const RECENT_MS = 5000;
const SHOWN_FILES = 200;

function recentPoints({ points }) {
  return points.filter((point) => point.time_ms > points.at(-1).time_ms - RECENT_MS);
}

function timeLeft(job, points) {
  const [first, last] = [points[0], points.at(-1)];
  if (job.state !== "running" || !job.max_iteration || !last || last.iteration === first.iteration) return null;
  return ((last.time_ms - first.time_ms) / (last.iteration - first.iteration)) * (job.max_iteration - job.iteration);
}

function freshness(point) {
  if (!point) return "no step yet";
  return now() - point.time_ms < 2 * RECENT_MS ? "in the last seconds" : `as of ${format.moment(point.time_ms)}`;
}

function trainingTiles(job, course) {
  const recent = recentPoints(course);
  const test = course.tests.at(-1);
  const names = Object.keys(test?.scores ?? {});
  const score = names.find((name) => /acc|top/i.test(name)) ?? names.find((name) => !/loss/i.test(name)) ?? names[0];
  const isRunning = job.state === "running";
  const left = timeLeft(job, recent);
  const speed = isRunning ? summarise(recent, "samples_per_second", "speed") : job.samples_per_second;
  return [
    tile("Iteration", format.count(job.iteration), job.max_iteration ? `of ${format.count(job.max_iteration)}` : "so far"),
    tile("Loss", format.number(job.loss, 3), `learning rate ${format.number(recent.at(-1)?.learning_rate, 3)}`),
    tile(`Test ${score ?? "score"}`, format.number(test?.scores[score]), test ? `at iteration ${format.count(test.iteration)}` : "no test yet"),
    tile("Samples a second", format.count(speed), isRunning ? freshness(recent.at(-1)) : "on average"),
    tile("Ran for", format.duration(runTime(job)), left == null ? startOf(job) : `${format.duration(left)} to go`),
  ];
}

const startOf = (job) => (job.started_ms == null ? "not started" : `from ${format.moment(job.started_ms)}`);

const commandTiles = (job) => [
  tile("Progress", format.progress(job.progress), job.progress == null ? "none reported" : "as reported"),
  tile("Ran for", format.duration(runTime(job)), startOf(job)),
  tile("Attempt", job.attempt || "–", `of ${job.attempts}`),
];

function crewTile(job) {
  const asked = job.min_workers === job.max_workers ? job.max_workers : `${job.min_workers} to ${job.max_workers}`;
  if (job.state !== "running") return tile("Workers", asked, "asked for");
  return tile("Workers", job.workers, job.servers ? `with ${format.plural(job.servers, "server")}` : `${asked} asked for`);
}

const stepMs = (times) => PHASES.reduce((sum, phase) => sum + times[`${phase}_ms`], 0);

const phaseBar = (times, fullMs) =>
  h(
    "span.bar.phases",
    { title: PHASES.map((phase) => `${phase} ${format.stepTime(times[`${phase}_ms`])}`).join(", ") },
    PHASES.map((phase) => h(`span.${phase}`, { style: `width: ${((100 * times[`${phase}_ms`]) / fullMs).toFixed(1)}%` })),
  );

function stepCard(job, course) {
  const points = job.state === "running" ? recentPoints(course) : course.points;
  const times = Object.fromEntries(PHASES.map((phase) => [`${phase}_ms`, summarise(points, `${phase}_ms`)]));
  const total = stepMs(times);
  if (!(total > 0)) return card("Where a step's time goes", h("p.empty", "No step has been taken."));
  const longest = Math.max(...course.ranks.map(stepMs));
  const key = (phase) =>
    h(
      "",
      h(".label", h(`i.${phase}`), phase),
      h("b", format.stepTime(times[`${phase}_ms`])),
      h("span.muted", ` ${format.percent(times[`${phase}_ms`] / total)}`),
    );
  const rank = (one) =>
    h(".meter", h("span.label", `Task ${one.rank}`), phaseBar(one, longest), h("span.figure", `${format.stepTime(stepMs(one))} · ${format.plural(one.steps, "step")}`));
  return card(
    ["Where a step's time goes", h("span.aside.muted", `${format.stepTime(total)} a step`)],
    h(".breakdown", phaseBar(times, total), h(".keys", PHASES.map(key))),
    course.ranks.length > 1 && h(".meters.scroll", course.ranks.map(rank)),
  );
}

const TASK_COLUMNS = [
  ["Task", (task) => [`${task.rank} `, h("span.muted", task.role)]],
  ["Host", (task) => task.host],
  ["State", (task) => [badge(task.state), task.progress != null && ` ${format.progress(task.progress)}`]],
  ["Started", (task) => format.moment(task.started_ms), "number"],
  ["Ran for", (task) => format.duration(runTime(task)), "number"],
];
const ATTEMPT_COLUMN = ["Attempt", (task) => task.attempt, "number"];
const REASON_COLUMN = ["Why it ended", (task) => h(".cut.muted", { title: task.reason }, task.reason), "wide"];

function taskCard(job) {
  const columns = [...TASK_COLUMNS];
  if (job.attempt > 1) columns.push(ATTEMPT_COLUMN);
  if (job.tasks.some((task) => task.reason)) columns.push(REASON_COLUMN);
  const tasks = [...job.tasks].sort((a, b) => a.rank - b.rank || b.started_ms - a.started_ms);
  return card("Tasks", table(columns, tasks, "None has started."));
}

// Of a job with local steps. A task that has been replaced gives way to its replacement.
function roundCard(job) {
  const latest = new Map();
  for (const task of [...job.tasks].sort((a, b) => a.started_ms - b.started_ms)) if (task.rounds) latest.set(task.rank, task);
  const tasks = [...latest.values()].sort((a, b) => a.rank - b.rank);
  if (tasks.length === 0) return null;
  const steps = ({ rounds }) => (rounds.count ? format.number(rounds.steps_per_round, 3) : h("span.muted", "starting"));
  const waits = ({ rounds }) => [
    format.duration(rounds.wait_ms),
    rounds.elapsed_ms > 0 && h("span.muted", ` ${format.percent(rounds.wait_ms / rounds.elapsed_ms)}`),
  ];
  const columns = [
    ["Task", (task) => task.rank],
    ["Steps a round", steps, "number"],
    ["Rounds", ({ rounds }) => format.count(rounds.count), "number"],
    ["Sent", ({ rounds }) => format.bytes(rounds.sent_bytes), "number"],
    ["Received", ({ rounds }) => format.bytes(rounds.received_bytes), "number"],
    ["Waited", waits, "number"],
  ];
  if (tasks.some(({ rounds }) => rounds.late_fragments)) columns.push(["Late", ({ rounds }) => format.count(rounds.late_fragments), "number"]);
  const planned = Math.max(...tasks.map(({ rounds }) => rounds.local_steps ?? 0));
  return card(["Rounds", planned > 0 && h("span.aside.muted", `of ${format.plural(planned, "local step")}`)], table(columns, tasks));
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function detailCard(job) {
  const needs = [
    job.gpus && format.plural(job.gpus, "GPU"),
    job.cores && format.plural(job.cores, "core"),
    job.memory_bytes && format.bytes(job.memory_bytes),
  ].filter(Boolean);
  const shards = job.shards.map((shard) => `${format.plural(shard.chunks, "chunk")} on ${shard.host}`);
  const rows = [
    ["Command", job.command && h("code", job.command.map((word) => [h("span", quoted(word)), " "]))],
    ["Framework", job.framework],
    ["Each task has", needs.join(", ")],
    ["Shards", shards.join(", ")],
    ["Complete replicas", job.replicas],
    ["Checkpoint", job.checkpoint != null && `iteration ${format.count(job.checkpoint)}`],
    ["Redone", job.redone_iterations && format.plural(job.redone_iterations, "iteration")],
    ["Submitted", format.moment(job.submitted_ms)],
    ["Ended", job.ended_ms && format.moment(job.ended_ms)],
  ].filter(([, value]) => value);
  return card("Details", h("dl", rows.map(([name, value]) => [h("dt", name), h("dd", value)])));
}

// The largest come first.
function tableCard(job) {
  // Not 100% if any row has come from a disk.
  const hitRate = ({ hit_rate: rate }) => (rate == null ? "–" : `${Math.floor(1000 * rate) / 10}%`);
  const columns = [
    ["Table", (each) => h(".cut", { title: each.name }, each.name), "wide"],
    ["Rows", (each) => format.count(each.rows), "number"],
    ["Size", (each) => format.bytes(each.bytes), "number"],
    ["In memory", (each) => format.bytes(each.memory_bytes), "number"],
    ["Hit rate", hitRate, "number"],
    ["Evictions", (each) => format.count(each.evictions), "number"],
  ];
  return card("Tables", table(columns, [...job.tables].sort((a, b) => b.bytes - a.bytes)));
}

// A snapshot that the cluster was not given to keep is listed where it was written.
function outputRows({ files, snapshots }) {
  const baseName = (path) => path.split("/").at(-1);
  const kept = new Set(files.map((file) => baseName(file.name)));
  const elsewhere = snapshots
    .filter((snapshot) => !kept.has(baseName(snapshot.path)))
    .map((snapshot) => ({ name: baseName(snapshot.path), location: snapshot.path, time_ms: snapshot.time_ms }));
  const isModel = (file) => file.name.endsWith(".caffemodel");
  return [...files, ...elsewhere].sort((a, b) => isModel(b) - isModel(a) || b.time_ms - a.time_ms);
}

function fileCard(job, outputs, download) {
  const title = "Saved models and files";
  if (!outputs) return card(title, h("p.empty", `Only ${job.user} and the operator can see them.`));
  const name = (file) =>
    file.location
      ? h(".cut", { title: `Written to ${file.location}` }, file.name)
      : h("button.link.cut", { title: "Download", onclick: () => download(file.name) }, file.name);
  const columns = [
    ["File", name, "wide"],
    ["Size", (file) => format.bytes(file.bytes), "number"],
    ["Saved", (file) => format.moment(file.time_ms || null), "number"],
  ];
  const rows = outputRows(outputs);
  if (rows.some((file) => file.location))
    columns.splice(1, 0, ["Written to", (file) => h(".cut.muted", { title: file.location }, file.location), "wide"]);
  return card(
    [title, rows.length > SHOWN_FILES && h("span.aside.muted", `${SHOWN_FILES} of ${format.count(rows.length)}`)],
    table(columns, rows.slice(0, SHOWN_FILES), hasEnded(job) ? "The job left none." : "None yet."),
  );
}

export function jobPage(id, refreshNow) {
  const top = h(".stack");
  const middle = h(".columns");
  const tables = h(".stack");
  const charts = chartGrid();
  const log = logCard(id);
  let problem = null;
  let drawn = null;

  async function attempt(action) {
    problem = null;
    await action().catch((error) => (problem = error.message));
    refreshNow();
  }

  const save = () => attempt(() => post(`jobs/${id}/save`));
  const cancel = () => confirm(`Cancel job ${id}? What is not saved is lost.`) && attempt(() => post(`jobs/${id}/cancel`));
  const download = (name) =>
    attempt(async () => {
      const link = await post(`jobs/${id}/links/${encodeURIComponent(name)}`);
      h("a", { href: link.url, download: true }).click();
    });

  function heading(job) {
    const title = job.is_yours ? null : `This job belongs to ${job.user}`;
    return h(
      ".heading",
      h(
        ".titles",
        h("h1", h("span.cut", job.name), badge(job.state)),
        h("p.muted", `Job ${job.id} of ${job.user}, in queue ${job.queue} at priority ${job.priority}`),
      ),
      !hasEnded(job) &&
        h(
          ".row",
          h("button.primary", { id: "save", title, disabled: !job.is_yours || job.state !== "running" || job.is_saving, onclick: save }, job.is_saving ? "Saving…" : "Save"),
          h("button.danger", { id: "cancel", title, disabled: !job.is_yours, onclick: cancel }, "Cancel"),
        ),
    );
  }

  async function refresh() {
    const job = await get(`jobs/${id}`);
    // A PyTorch job does not say beforehand how many steps it will take.
    const trains = job.max_iteration > 0 || job.iteration > 0;
    const [course, outputs] = await Promise.all([
      trains && get(`jobs/${id}/chart`),
      job.is_yours && get(`jobs/${id}/files`),
      log.refresh(job),
    ]);
    if (!top.isConnected) return;
    const share = job.state === "running" && job.progress != null ? format.progress(job.progress) : job.state;
    document.title = `${share} · ${job.name} · monsoon`;
    render(
      top,
      heading(job),
      problem && h("p.banner.failed", { role: "alert" }, problem),
      job.reason && job.state !== "cancelled" && h(`p.banner.${job.state}`, job.reason),
      job.progress != null && bar(job.progress, job.state),
      h(".tiles", trains ? trainingTiles(job, course) : commandTiles(job), crewTile(job)),
    );
    render(middle, trains && stepCard(job, course), roundCard(job), taskCard(job), fileCard(job, outputs, download), detailCard(job));
    render(tables, job.tables?.length > 0 && tableCard(job));
    tables.style.display = job.tables?.length > 0 ? "" : "none";
    const picture = JSON.stringify([course, matchMedia("(prefers-color-scheme: dark)").matches]);
    if (trains && picture !== drawn) charts.draw(course);
    drawn = picture;
  }

  return { element: h(".stack", top, charts.element, middle, tables, log.element), refresh, close: charts.close };
}
