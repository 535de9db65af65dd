// The queue and the history, a page at a time. The filters are kept in the address.
import { get, now } from "./api.js";
import { badge, bar, h, render, table } from "./dom.js";
import * as format from "./format.js";

const PAGE = 50;
const STATES = ["running", "queued", "succeeded", "failed", "cancelled"];

export const hasEnded = (job) => job.state !== "running" && job.state !== "queued";

// Of a job or a task.
export const runTime = (run) => (run.started_ms == null ? null : (run.ended_ms ?? now()) - run.started_ms);

function progress(job) {
  if (job.reason && job.state !== "cancelled") return h(".cut.muted", { title: job.reason }, job.reason);
  if (job.progress == null) return "";
  return h(".progress", bar(job.progress, job.state), format.progress(job.progress));
}

const COLUMNS = [
  ["Job", (job) => h("a.cut", { href: `#/jobs/${job.id}`, title: job.name }, h("span.muted", `${job.id} `), job.name), "name"],
  ["State", (job) => badge(job.state)],
  ["Progress", progress, "wide"],
  ["Owner", (job) => job.user],
  ["Queue", (job) => job.queue],
  ["Priority", (job) => job.priority, "number"],
  ["Workers", (job) => (job.state === "running" ? job.workers : "–"), "number"],
  ["Loss", (job) => format.number(job.loss, 3), "number"],
  ["Submitted", (job) => format.moment(job.submitted_ms), "number"],
  ["Ran for", (job) => format.duration(runTime(job)), "number"],
];

export const jobTable = (jobs, whenEmpty) => table(COLUMNS, jobs, whenEmpty);

export function jobsPage(filters, refreshNow) {
  const tabs = h(".tabs");
  const list = h("section.card");
  let earlierPages = []; // the `before` of each that led here

  function change(name, value) {
    if (name !== "before") {
      filters.delete("before");
      earlierPages = [];
    }
    if (value) filters.set(name, value);
    else filters.delete(name);
    history.replaceState(null, "", `#/jobs?${filters}`);
    refreshNow();
  }

  function older(page) {
    earlierPages.push(filters.get("before"));
    change("before", page.next_before);
  }

  const field = (name, label) =>
    h("input", {
      type: "search",
      name,
      placeholder: label,
      "aria-label": label,
      value: filters.get(name),
      oninput: (event) => change(name, event.target.value.trim()),
    });

  const tab = (state, label, number) =>
    h(
      "button",
      { "aria-pressed": String((filters.get("state") ?? "") === state), onclick: () => change("state", state) },
      label,
      h("span.muted", format.count(number)),
    );

  async function refresh() {
    const asked = String(filters);
    const page = await get("jobs", { ...Object.fromEntries(filters), limit: PAGE });
    if (asked !== String(filters)) return;
    const total = STATES.reduce((all, state) => all + page.counts[state], 0);
    render(tabs, tab("", "all", total), STATES.map((state) => tab(state, state, page.counts[state])));
    render(
      list,
      jobTable(page.jobs, asked ? "No job matches." : "No job has been submitted yet."),
      (page.next_before || filters.has("before")) &&
        h(
          ".pager",
          h("span.muted", `${format.count(page.older)} older`),
          h("button", { disabled: !filters.has("before"), onclick: () => change("before", earlierPages.pop()) }, "Newer"),
          h("button", { disabled: !page.next_before, onclick: () => older(page) }, "Older"),
        ),
    );
  }

  const fields = h(".row", field("name", "Name"), field("user", "Owner"), field("queue", "Queue"));
  return { element: h(".stack", h(".toolbar", tabs, fields), list), refresh };
}
