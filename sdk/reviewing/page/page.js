"use strict";
const $ = (id) => document.getElementById(id);
const POLL_MS = 400, RETRY_MS = 2000;
// A rival that overlaps less is seldom on the same object, and in a crowd would hide the picture.
const FAINT_IOU = 0.15;

let state = null;
let token = sessionStorage.getItem("token") || "";
let ended = false, locked = false, shownNumber = null, timer = null;
// Answers on their way to the server. The page has already moved on from their questions.
const sent = new Set();
// By question number: null while its two pictures load, then their addresses.
const pictures = new Map();
// Requests that change or read the state go one after another, so that they arrive in order.
let line = Promise.resolve();
// Until an undo is through, the question on the screen is not the next one.
let undoing = 0;

class Refusal extends Error {}

async function request(path, body) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const options = body === undefined ? { headers } : { headers, method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(30000) });
  if (response.ok) return response;
  locked = response.status === 401;
  const reason = await response.json().then((reply) => reply.error, () => null);
  throw new Refusal(reason || `edgecal answered with status ${response.status}.`);
}

function report(error) {
  const lost = "Cannot reach edgecal. If it has stopped, run the same command again: saved answers are kept.";
  $("error").textContent = locked ? "That token is wrong." : error instanceof Refusal ? error.message : lost;
  $("error").hidden = locked && !token;
}

function send(path, body) {
  line = line.then(async () => {
    let failed = false;
    try {
      const isFirst = state === null;
      state = await (await request(path, body)).json();
      if (body !== undefined || isFirst || $("error").dataset.passing) $("error").hidden = true;
      if (isFirst && state.answered === 0) $("help").showModal();
    } catch (error) {
      failed = true;
      report(error);
      // A lost answer is shown until the next one is saved; a lost connection only until it is back.
      $("error").dataset.passing = body === undefined ? "yes" : "";
    }
    sent.delete(body?.question);
    if (path === "undo") undoing -= 1;
    clearTimeout(timer);
    const isIdle = state?.scanning && (state.questions.length < 2 || !state.certainty);
    if (!ended && !locked && (failed || isIdle)) {
      timer = setTimeout(() => send("state"), failed && body === undefined ? RETRY_MS : POLL_MS);
    }
    render();
  });
}

async function loadPictures(number) {
  pictures.set(number, null);
  const load = async (view) => {
    const image = new Image();
    image.src = URL.createObjectURL(await (await request(`picture/${number}/${view}`)).blob());
    await image.decode();
    return image;
  };
  try {
    const [zoom, frame] = await Promise.all([load("zoom"), load("frame")]);
    pictures.set(number, { zoom, frame });
    render();
  } catch (error) {
    if (ended || !openQuestions().some((question) => question.number === number)) return;
    report(error);
    setTimeout(() => { pictures.delete(number); send("state"); }, RETRY_MS);
  }
}

function shape(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

const place = ([left, top, right, bottom]) => ({ x: left, y: top, width: right - left, height: bottom - top });

function iou(first, second) {
  const area = ([left, top, right, bottom]) => (right - left) * (bottom - top);
  const shared = area(first.map((side, index) => (index < 2 ? Math.max : Math.min)(side, second[index])));
  return shared / (area(first) + area(second) - shared);
}

function outlines(box, rivals) {
  const outline = (corners, kind) => shape("rect", { ...place(corners), class: `outline ${kind}` });
  const drawn = (corners, kind) => [outline(corners, "shadow"), outline(corners, kind)];
  const rival = (corners) => (iou(box, corners) < FAINT_IOU ? [outline(corners, "rival faint")] : drawn(corners, "rival"));
  return [...rivals.flatMap(rival), ...drawn(box, "box")];
}

function element(name, text, className = "") {
  return Object.assign(document.createElement(name), { textContent: text, className });
}

function showQuestion(question) {
  const name = question.class_name;
  const article = /^(an?|the) /i.test(name) ? "" : /^[aeiou]/i.test(name) ? "an " : "a ";
  $("question").replaceChildren(`Is this ${article}`, element("b", name), ", well boxed?");
  $("hint").replaceChildren(...(question.rivals.length
    ? ["Say no if a ", element("span", "dashed box"), " already fits the same one."]
    : ["The yellow box need only fit roughly: see the examples."]));
  for (const view of ["zoom", "frame"]) {
    const area = place(question.views[view]), viewBox = Object.values(area).join(" ");
    const picture = shape("image", { ...area, href: pictures.get(question.number)[view].src, preserveAspectRatio: "none" });
    // The inner drawing cuts off what lies outside the picture.
    const inner = shape("svg", { ...area, viewBox });
    inner.append(picture, ...outlines(question.xyxy, question.rivals));
    $(view).setAttribute("viewBox", viewBox);
    $(view).replaceChildren(inner);
  }
}

function describeCertainty({ margin, later_margin: later, pays }) {
  const now = `By now, confidences will be true to within about ${Math.round(margin)} points.`;
  return pays
    ? `${now} ${state.more} more answers would make that ${Math.round(later)}.`
    : `${now} More answers now add little.`;
}

function openQuestions() {
  return state ? state.questions.filter((question) => !sent.has(question.number)) : [];
}

function render() {
  const open = openQuestions(), [current] = open;
  for (const [number, loaded] of pictures) {
    if (!loaded || state.questions.some((question) => question.number === number)) continue;
    Object.values(loaded).forEach((image) => URL.revokeObjectURL(image.src));
    pictures.delete(number);
  }
  if (!ended) open.filter(({ number }) => !pictures.has(number)).forEach(({ number }) => loadPictures(number));

  const answered = state ? state.answered + sent.size : 0;
  const isComplete = state && !current && !sent.size && (answered >= state.wanted || !state.scanning);
  const isReady = current && pictures.get(current.number);
  const screen = locked ? "locked" : ended || isComplete ? "done" : isReady ? "asking" : "waiting";
  for (const id of ["locked", "done", "asking", "waiting"]) $(id).hidden = id !== screen;
  if (screen === "asking" && current.number !== shownNumber) showQuestion(current);
  shownNumber = screen === "asking" ? current.number : null;
  $("asking").dataset.number = shownNumber ?? "";
  for (const id of ["yes", "no", "unsure"]) $(id).disabled = screen !== "asking";
  $("undo").disabled = !(state?.can_undo || sent.size);
  $("keys").hidden = $("finish").hidden = ended || locked;
  if (!state) return;

  $("count").textContent = `${answered} of ${state.wanted}`;
  Object.assign($("progress"), { max: state.wanted, value: answered });
  $("frames").textContent = `${state.frames} distinct frames so far`;
  $("certainty").textContent = state.certainty ? describeCertainty(state.certainty) : "";
  $("certainty").className = state.certainty?.pays === false ? "enough" : "";
  const ranOut = !ended && answered < state.wanted ? " The footage has no more boxes to ask about." : "";
  $("closing").textContent = `${answered} ${answered === 1 ? "answer is" : "answers are"} saved.${ranOut}`;
  $("advice").textContent = `${ended ? "Close this page" : "Finish"}, then calibrate with:`;
  $("command").textContent = state.next_command;
  $("more").textContent = `Answer ${state.more} more`;
  $("more").hidden = Boolean(ranOut);
  $("choices").hidden = ended;
}

function answer(correct) {
  if (shownNumber === null || undoing) return;
  const question = shownNumber;
  sent.add(question);
  send("answer", { question, correct });
  render();
}

function undo() {
  undoing += 1;
  send("undo", {});
}

function finish() {
  line = line.then(() => request("finish", {})).then(() => { ended = true; clearTimeout(timer); }, report).then(render);
}

function drawExamples() {
  const car = [35, 30, 85, 56];
  const examples = [
    [[33, 28, 86, 58], [], "tight"],
    [[27, 25, 93, 61], [], "loose"],
    [[50, 30, 100, 56], [], "shifted"],
    [[35, 30, 54, 56], [], "only a part"],
    [[14, 16, 104, 66], [], "far too large"],
    [[30, 25, 80, 59], [[34, 29, 86, 57]], "already boxed"],
  ];
  const body = "M35 50v-8l9-2 7-10h18l8 10 8 2v8h-5a6 6 0 0 1-12 0h-16a6 6 0 0 1-12 0z";
  for (const [box, rivals, text] of examples) {
    const isRight = iou(box, car) >= 0.5 && !rivals.length;
    const drawing = shape("svg", { viewBox: "8 10 104 62", role: "img", "aria-label": text });
    drawing.append(shape("path", { d: body, fill: "#d5dde5" }), ...outlines(box, rivals));
    const caption = element("figcaption", "");
    caption.append(element("b", isRight ? "Yes" : "No", isRight ? "yes" : "no"), `: ${text}`);
    if (!rivals.length) caption.append(`, IoU\u00a0${iou(box, car).toFixed(2)}`);
    $("examples").appendChild(element("figure", "")).append(drawing, caption);
  }
}

const actions = {
  yes: () => answer(true), no: () => answer(false), unsure: () => answer(null),
  undo, more: () => send("more", {}),
  explain: () => $("help").showModal(), finish, close: finish,
};
const keys = {
  y: "yes", arrowright: "yes", n: "no", arrowleft: "no", u: "unsure", arrowdown: "unsure",
  z: "undo", backspace: "undo", "?": "explain",
};
for (const [id, action] of Object.entries(actions)) $(id).addEventListener("click", action);
addEventListener("keydown", (event) => {
  const id = keys[event.key.toLowerCase()];
  // A held key would answer questions unseen.
  if (!id || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if ($("help").open || locked || ended) return;
  event.preventDefault();
  $(id).click();
});
$("locked").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header carries bytes, and the server compares UTF-8.
  token = String.fromCharCode(...new TextEncoder().encode($("token").value.trim()));
  sessionStorage.setItem("token", token);
  locked = false;
  send("state");
});
drawExamples();
render();
send("state");
