// The server owns the jobs, and this page polls them. Text from users only ever goes into `textContent` and `value`.

const BUSY_POLL_MS = 400;
const IDLE_POLL_MS = 2000;
const TINY_PIXELS = 128; // a result this small is enlarged without smoothing
const SIMPLE_FIELDS = ["prompt", "negative_prompt", "num_inference_steps", "guidance_scale", "num_frames", "fps", "n", "seed", "strength"];
const UPLOADS = ["image", "mask"];

const byId = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const form = byId("form");
const field = (name) => form.querySelector(`[name="${name}"]`);
const loraFields = () => [...form.querySelectorAll('[name="lora_scales"]')];

const ownUploads = new Map(); // by the id of each job that this page has started
const rows = new Map(); // of the unfinished jobs, by id
const ended = new Set();
let defaults = {};
let since = 0;
let isFollowing = true; // the stage shows the running job, from a click on it to a click on a result
let isPolling = false;
let timer;

async function call(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Is it still running?");
  });
  const body = await response.json().catch(() => null);
  if (!response.ok) throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  return body;
}

function showProblem(message) {
  byId("problem").textContent = message;
  if (message) byId("problem").scrollIntoView({ block: "nearest" });
}

// The form

function buildForm(description) {
  defaults = description.defaults;
  byId("model").textContent = description.model;
  document.title = `${description.model} · offload-disk`;
  for (const element of form.querySelectorAll("[data-for]")) {
    if (!(element.dataset.for in defaults)) element.remove();
  }
  for (const name of description.loras) {
    const label = make("label", { textContent: name });
    label.append(make("input", { name: "lora_scales", type: "number", step: "any", required: true }));
    byId("loras").append(label);
  }
  fillForm({}, {});
  document.querySelector("main").hidden = false;
}

function fillForm(fields, uploads) {
  for (const name of SIMPLE_FIELDS.filter(field)) field(name).value = fields[name] ?? defaults[name] ?? "";
  const [, width = "", height = ""] = /(\d+)x(\d+)/.exec(fields.size) ?? [];
  if (field("width")) [field("width").value, field("height").value] = [width, height];
  loraFields().forEach((input, index) => (input.value = (fields.lora_scales ?? defaults.lora_scales)[index]));
  for (const name of UPLOADS.filter(field)) setFiles(name, uploads[name] ?? []);
  updateForm();
}

function setFiles(name, files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  field(name).files = transfer.files;
}

const hasImage = () => field("image")?.files.length > 0;

function updateForm() {
  for (const element of form.querySelectorAll(".needs-image, #clear-image")) element.hidden = !hasImage();
  byId("clear-seed").hidden = !field("seed").value;
  ["width", "height"].filter(field).forEach((name, index) => {
    field(name).placeholder = hasImage() ? "auto" : (defaults.size?.[index] ?? "auto");
  });
}

// A value that is the default is left out, so that the request is the one that `run` makes without the flag.
function readForm() {
  const body = new FormData();
  for (const name of SIMPLE_FIELDS.filter(field)) {
    const { value } = field(name);
    if (value === String(defaults[name] ?? "") || (name === "strength" && !hasImage())) continue;
    body.set(name, name === "seed" ? value || "-1" : value);
  }
  if (field("width")?.value || field("height")?.value) {
    const side = (name, other) => field(name).value || Number(field(name).placeholder) || field(other).value;
    body.set("size", `${side("width", "height")}x${side("height", "width")}`);
  }
  for (const input of loraFields()) body.append("lora_scales", input.value);
  for (const name of hasImage() ? UPLOADS.filter(field) : []) {
    for (const file of field(name).files) body.append(name, file);
  }
  return body;
}

async function generate(event) {
  event.preventDefault();
  const body = readForm();
  byId("generate").disabled = true;
  showProblem("");
  try {
    const job = await call("jobs", { method: "POST", body });
    ownUploads.set(job.id, Object.fromEntries(UPLOADS.map((name) => [name, body.getAll(name)])));
    isFollowing = true;
    await poll();
    if (byId("output").offsetTop > form.offsetTop) byId("output").scrollIntoView({ behavior: "smooth" });
  } catch (error) {
    showProblem(error.message);
  }
  byId("generate").disabled = false;
}

// Running jobs

function duration(seconds) {
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function stateOf(job, isFirst) {
  if (!job.step) return isFirst ? "Starting" : "Waiting";
  if (job.step === job.steps) return "Finishing";
  const left = job.seconds_left === null ? "" : ` · about ${duration(job.seconds_left)} left`;
  return `Step ${job.step} of ${job.steps}${left}`;
}

function showRunning(jobs) {
  for (const [id, row] of rows) {
    if (jobs.some((job) => job.id === id)) continue;
    row.remove();
    rows.delete(id);
  }
  for (const job of jobs) {
    if (!rows.has(job.id)) addRow(job);
    rows.get(job.id).querySelector(".state").textContent = stateOf(job, job === jobs[0]);
    Object.assign(rows.get(job.id).querySelector("progress"), { max: job.steps || 1, value: job.step });
  }
  const previewed = jobs.find((job) => job.has_preview && ownUploads.has(job.id));
  if (isFollowing && previewed) showPreview(previewed);
  if (!previewed && byId("preview")) {
    byId("view").replaceChildren(make("p", { className: "muted", textContent: "The job ended without a result." }));
  }
}

function addRow(job) {
  const row = byId("queued").content.firstElementChild.cloneNode(true);
  row.querySelector(".title").textContent = job.fields.prompt ?? `Seed ${job.fields.seed}`;
  row.querySelector("button").addEventListener("click", ({ target }) => {
    Object.assign(target, { disabled: true, textContent: "Stopping" });
    call(`jobs/${job.id}/stop`, { method: "POST" }).then(poll, (error) => showProblem(error.message));
  });
  row.addEventListener("click", () => (isFollowing = true));
  rows.set(job.id, row);
  byId("queue").append(row);
}

function showPreview(job) {
  const source = `jobs/${job.id}/preview?step=${job.step}`;
  if (byId("preview")?.getAttribute("src") === source) return;
  const image = make("img", { id: "preview", alt: "A rough preview", src: source });
  image.addEventListener("load", () => {
    if (!isFollowing || !rows.has(job.id)) return;
    byId("view").replaceChildren(image);
    document.querySelector("[aria-current]")?.removeAttribute("aria-current");
    document.querySelector("figcaption").hidden = true;
  });
}

// Results

const urlOf = (job, index) => `jobs/${job.id}/results/${index}`;

function mediaFor(job, index, properties) {
  const className = parseInt(job.results[index].size) <= TINY_PIXELS ? "tiny" : "";
  const tag = { image: "img", video: "video", sound: "audio" }[job.medium];
  return make(tag, { className, alt: job.fields.prompt ?? `Seed ${job.fields.seed}`, ...properties, src: urlOf(job, index) });
}

function showResult(job, index, button) {
  const { name, size } = job.results[index];
  byId("view").replaceChildren(mediaFor(job, index, { id: "result", controls: true, loop: job.medium === "video" }));
  byId("shown-prompt").textContent = job.fields.prompt ?? "";
  const facts = [size?.replace("x", " × "), `seed ${job.fields.seed}`, duration(job.seconds)];
  byId("shown-facts").textContent = `${facts.filter(Boolean).join(" · ")} ·`;
  Object.assign(byId("download"), { href: urlOf(job, index), textContent: name });
  byId("shown-notes").textContent = job.warnings.join("\n");
  document.querySelector("figcaption").hidden = false;
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  button.setAttribute("aria-current", "true");
}

function restore(job) {
  fillForm(job.fields, ownUploads.get(job.id) ?? {});
  const lacksInputs = job.inputs.length && !ownUploads.has(job.id);
  showProblem(lacksInputs ? `To make this again, also choose ${job.inputs.join(", ")}.` : "");
}

function addEnded(job) {
  ended.add(job.id);
  if (job.error && job.error.code !== "stopped" && ownUploads.has(job.id)) showProblem(job.error.message);
  const buttons = job.results.map(({ name }, index) => {
    const button = make("button", { type: "button", title: job.fields.prompt ?? name });
    button.append(job.medium === "sound" ? name : mediaFor(job, index, { loading: "lazy", preload: "metadata" }));
    button.querySelector("img")?.addEventListener("error", () => button.remove()); // its file is gone
    button.addEventListener("click", () => {
      isFollowing = false;
      showResult(job, index, button);
      restore(job);
    });
    return button;
  });
  if (!buttons.length) return;
  byId("gallery").prepend(...buttons);
  byId("results").hidden = false;
  if (isFollowing || ownUploads.has(job.id)) showResult(job, 0, buttons[0]);
}

async function poll() {
  if (isPolling) return;
  isPolling = true;
  clearTimeout(timer);
  try {
    const { now, weights, jobs } = await call(`jobs?since=${since}`);
    since = now;
    jobs.filter((job) => job.seconds !== null && !ended.has(job.id)).forEach(addEnded);
    showRunning(jobs.filter((job) => job.seconds === null));
    Object.assign(byId("weights"), { className: "muted", textContent: weights });
  } catch (error) {
    Object.assign(byId("weights"), { className: "problem", textContent: error.message });
  }
  isPolling = false;
  timer = setTimeout(poll, rows.size ? BUSY_POLL_MS : IDLE_POLL_MS);
}

form.addEventListener("submit", generate);
form.addEventListener("input", updateForm);
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    byId("generate").click();
  }
});
byId("clear-seed").addEventListener("click", () => {
  field("seed").value = "";
  updateForm();
});
byId("clear-image").addEventListener("click", () => {
  for (const name of UPLOADS.filter(field)) setFiles(name, []);
  updateForm();
});

buildForm(await call("form"));
poll();
