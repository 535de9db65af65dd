// Chooses the page from the address, and keeps it fresh while it can be seen.
//
// A page is a function of the address's parts that gives { element, refresh, close }.
import { Refusal, forgetToken, get, hasToken, keepToken } from "./api.js";
import { clusterPage } from "./cluster.js";
import { h, render } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";

const REFRESH_MS = 1000;
const main = document.querySelector("main");
let page = null;
let timer = null;
let turn = 0;

function showLink(state, text) {
  const link = document.getElementById("link");
  link.className = state;
  link.textContent = text;
  main.classList.toggle("stale", state === "lost");
}

function show(next) {
  page?.close?.();
  page = next;
  main.replaceChildren(page.element);
}

function signInPage(problem) {
  const field = h("input", { type: "password", "aria-label": "Token", placeholder: "Token or link", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(field.value);
    route();
  };
  const element = h(
    "form.card.notice",
    { onsubmit },
    h("h1", "Open the dashboard"),
    h("p", "Run ", h("code", "monsoon dashboard"), " and follow its link, or paste it here."),
    problem && h("p.problem", problem),
    h(".row", field, h("button.primary", "Open")),
  );
  return { element };
}

function signOut(problem) {
  forgetToken();
  render(document.getElementById("visitor"));
  showLink("", "");
  show(signInPage(problem));
}

async function showVisitor() {
  const place = document.getElementById("visitor");
  if (place.hasChildNodes()) return;
  const me = await get("me");
  render(place, me.user ?? "operator", h("button.quiet", { onclick: () => signOut() }, "Sign out"));
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  if (!page.refresh || document.hidden) return;
  try {
    await Promise.all([showVisitor(), page.refresh()]);
    if (mine === turn && page.refresh) showLink("live", "Live");
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return signOut(error.message);
    if (error.status === 400 || error.status === 404)
      return show({ element: h(".card.notice", h("p", error.message), h("a", { href: "#/jobs" }, "All jobs")) });
    showLink("lost", error instanceof Refusal ? error.message : "No answer from the scheduler; trying again");
    if (!(error instanceof Refusal)) console.warn(error);
  }
  if (mine === turn) timer = setTimeout(refresh, REFRESH_MS);
}

function route() {
  const [path, query] = location.hash.slice(1).split("?");
  const id = /^\/jobs\/(\d+)$/.exec(path)?.[1];
  const isJobs = path.startsWith("/jobs");
  document.getElementById("nav-cluster").classList.toggle("current", !isJobs);
  document.getElementById("nav-jobs").classList.toggle("current", isJobs);
  document.title = `${isJobs ? "Jobs" : "Cluster"} · monsoon`;
  if (!hasToken()) show(signInPage());
  else show(id ? jobPage(id, refresh) : isJobs ? jobsPage(new URLSearchParams(query), refresh) : clusterPage());
  refresh();
}

if (new URLSearchParams(location.search).has("token")) {
  keepToken(location.search);
  history.replaceState(null, "", location.pathname + location.hash);
}
addEventListener("hashchange", route);
document.addEventListener("visibilitychange", refresh);
route();
