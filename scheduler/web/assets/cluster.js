// The cluster: what it is doing, its hosts, and their nodes.
import { get } from "./api.js";
import { badge, bar, card, h, render, table, tile } from "./dom.js";
import * as format from "./format.js";
import { jobTable } from "./jobs.js";

const SHOWN_JOBS = 8;
const HISTORY = 60;
const ROLES = ["scheduler", "server", "worker"];
const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);
const isUp = (node) => node.state !== "dead";

// Each host's recent CPU use, as seen by this tab.
const cpuHistory = new Map();

function groupByHost(nodes) {
  const hosts = new Map();
  for (const node of nodes) hosts.set(node.host, [...(hosts.get(node.host) ?? []), node]);
  return [...hosts]
    .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }))
    .map(([name, own]) => {
      own.sort((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role) || a.pid - b.pid);
      const usages = own.filter((node) => isUp(node) && node.usage).map((node) => node.usage);
      const usage = usages.find((one) => one.gpus.length > 0) ?? usages[0];
      const history = [...(cpuHistory.get(name) ?? []), usage?.cpu_busy ?? 0].slice(-HISTORY);
      cpuHistory.set(name, history);
      return { name, nodes: own, usage, history };
    });
}

function tiles(nodes, hosts, counts) {
  const workers = nodes.filter((node) => node.role === "worker" && isUp(node));
  const servers = nodes.filter((node) => node.role === "server" && isUp(node));
  const troubled = nodes.filter((node) => ["dead", "suspect", "faulty"].includes(node.state)).length;
  const usages = hosts.map((host) => host.usage).filter(Boolean);
  const gpus = usages.flatMap((usage) => usage.gpus);
  const cores = sum(usages, (usage) => usage.cores);
  return h(
    ".tiles",
    tile("Running jobs", format.count(counts.running), `${format.count(counts.queued)} queued`),
    tile(
      "Slots in use",
      `${sum(workers, (node) => node.tasks)} / ${sum(workers, (node) => node.slots)}`,
      `on ${format.plural(workers.length, "worker")}`,
    ),
    tile(
      "Nodes up",
      `${nodes.filter(isUp).length} / ${nodes.length}`,
      troubled ? h("span.problem", `${troubled} in trouble`) : format.plural(servers.length, "server"),
    ),
    tile(
      "CPU",
      format.percent(cores ? sum(usages, (usage) => usage.cpu_busy * usage.cores) / cores : null),
      `of ${format.plural(cores, "core")}`,
    ),
    tile(
      "Memory",
      format.bytes(sum(usages, (usage) => usage.memory_used_bytes)),
      `of ${format.bytes(sum(usages, (usage) => usage.memory_bytes))}`,
    ),
    tile(
      "GPU",
      format.percent(gpus.length ? sum(gpus, (gpu) => gpu.busy) / gpus.length : null),
      gpus.length ? `of ${format.plural(gpus.length, "GPU")}` : "none found",
    ),
  );
}

const meter = (label, fraction, text, title) =>
  h(".meter", { title }, h("span.label", label), bar(fraction, fraction > 0.9 ? "high" : ""), h("span.figure", text));

const usedOf = (used, all) => `${format.bytes(used)} of ${format.bytes(all)}`;

function meters(usage) {
  if (!usage) return h("p.empty", "No readings from this host.");
  return h(
    ".meters",
    meter("CPU", usage.cpu_busy, `${format.percent(usage.cpu_busy)} of ${format.plural(usage.cores, "core")}`),
    meter("Memory", usage.memory_used_bytes / usage.memory_bytes, usedOf(usage.memory_used_bytes, usage.memory_bytes)),
    usage.gpus.map((gpu, index) =>
      meter(`GPU ${index}`, gpu.busy, `${format.percent(gpu.busy)} · ${usedOf(gpu.memory_used_bytes, gpu.memory_bytes)}`, gpu.name),
    ),
  );
}

const reservations = ({ tasks, slots, reserved, capacity, sole_user }) => [
  `${tasks} of ${format.plural(slots, "slot")}`,
  capacity?.gpus && `${reserved.gpus} of ${format.plural(capacity.gpus, "GPU")}`,
  reserved?.cores && format.plural(reserved.cores, "core"),
  reserved?.memory_bytes && format.bytes(reserved.memory_bytes),
  sole_user && `only for ${sole_user}`,
];

function holding(node) {
  if (node.role === "worker") return reservations(node).filter(Boolean).join(", ");
  if (node.role === "server") return `${format.plural(node.shards, "shard")}, ${format.plural(node.chunks, "chunk")}`;
  return node.address;
}

const NODE_COLUMNS = [
  ["Node", (node) => h("span", { title: `${node.id} ${node.address ?? ""}` }, node.role, h("span.muted", ` ${node.pid}`))],
  ["State", (node) => h("span", badge(node.state), isUp(node) && node.fault && h("div.muted", node.fault))],
  ["Holds", holding],
  ["CPU", (node) => format.percent(isUp(node) ? node.usage?.process_cores : null), "number"],
  ["Memory", (node) => format.bytes(isUp(node) ? node.usage?.process_memory_bytes : null), "number"],
];

function hostCard(host) {
  const spark = host.history.map((busy) => h("span", { style: `height: ${Math.max(100 * busy, 4).toFixed(0)}%` }));
  return card(
    [h("span.cut", host.name), h("span.spark", { title: "CPU use, lately" }, spark)],
    meters(host.usage),
    table(NODE_COLUMNS, host.nodes),
  );
}

const QUEUE_COLUMNS = [
  ["Queue", (queue) => h("a", { href: `#/jobs?${new URLSearchParams({ queue: queue.name })}` }, queue.name)],
  ["Holds", (queue) => h(".progress", bar(queue.use), format.percent(queue.use))],
  ["Share", (queue) => queue.share, "number"],
  ["Running", (queue) => format.count(queue.running), "number"],
  ["Queued", (queue) => format.count(queue.queued), "number"],
  ["Tasks", (queue) => format.count(queue.tasks), "number"],
];

export function clusterPage() {
  const element = h(".stack");
  async function refresh() {
    const [nodes, queues, running, queued] = await Promise.all([
      get("nodes"),
      get("queues"),
      get("jobs", { state: "running", limit: SHOWN_JOBS }),
      get("jobs", { state: "queued", limit: SHOWN_JOBS }),
    ]);
    const hosts = groupByHost(nodes);
    const jobs = [...new Map([...running.jobs, ...queued.jobs].map((job) => [job.id, job])).values()];
    const unshown = running.counts.running + running.counts.queued - SHOWN_JOBS;
    render(
      element,
      tiles(nodes, hosts, running.counts),
      card(
        ["Running and queued", h("a.aside", { href: "#/jobs" }, unshown > 0 ? `${format.count(unshown)} more` : "All jobs")],
        jobTable(jobs.slice(0, SHOWN_JOBS), ["The cluster is idle. Start a job with ", h("code", "monsoon submit"), "."]),
      ),
      h(".columns", hosts.map(hostCard), card("Queues", table(QUEUE_COLUMNS, queues, "None."))),
    );
  }
  return { element, refresh };
}
