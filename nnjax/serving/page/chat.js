"use strict";
const $ = (id) => document.getElementById(id);
const FIELDS = [...document.querySelectorAll("#settings input, #settings select, #key, #message")];
const NUMBERS = FIELDS.filter((field) => field.type === "number");
const CONTINUED_TOKENS = 200;
const INTERRUPTED = "Interrupted before it was finished.";

// What a reload keeps. A turn has a role and content, and may have reasoning, a note on how it
// ended, a mark that the model has forgotten it, or the text that it continues.
const saved = JSON.parse(sessionStorage.getItem("chat") ?? "{}");
let turns = saved.turns ?? [];
let model = saved.model;
// Only this tab knows it, so only this tab gets its prompts from the server's cache.
const cacheKey = saved.cacheKey ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
let facts = null; // from the server's /health
let answering = null; // the AbortController of the answer under way

function save() {
  const fields = Object.fromEntries(FIELDS.map((field) => [field.id, field.value]));
  try {
    sessionStorage.setItem("chat", JSON.stringify({ turns, model, cacheKey, fields }));
  } catch {
    report("This talk is too long for the browser to keep, so a reload would lose its end.", true);
  }
}

function report(text, failed = false) {
  $("status").textContent = text;
  $("status").classList.toggle("failed", failed);
}

// The server

class Problem extends Error {} // whose message is in the page's own words

function inOwnWords(status, error) {
  if (error?.code === "context_length_exceeded") {
    const limit = facts.context.toLocaleString();
    return `That is too long for the model, which reads ${limit} tokens in all. Shorten it.`;
  }
  if (status === 429) return "The server is busy. Try again in a moment.";
  if (status === 413) return "That is too much to send. Shorten it, or start a new chat.";
  if (status === 403) return "The server refuses this address. Open the link that it printed.";
  if (error && ["messages", "prompt"].includes(error.param)) return error.message.split(". ")[0] + ".";
  if (error) return "The server could not answer. Its log may say why.";
  return `Something between this page and the server failed (status ${status}). Try again.`;
}

function authorization() {
  // Word processors and chat programs turn a hyphen into a dash.
  const key = $("key").value.replace(/[\u2010-\u2015\u2212]/g, "-").replace(/[\s\u200b]/g, "");
  if (/[^!-~]/.test(key)) throw new Problem("That key has a character that no key has. Copy it again.");
  return key ? { Authorization: `Bearer ${key}` } : {};
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...authorization() };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...request, headers, signal });
  if (response.ok && !response.headers.get("Content-Type")?.includes("html")) return response;
  if (response.status === 401) {
    $("lock").hidden = false;
    const wrong = "That key is wrong. Copy it from where the server was started.";
    throw new Problem($("key").value ? wrong : "Enter the server's API key above.");
  }
  const answer = await response.json().catch(() => null);
  throw new Problem(inOwnWords(response.status, answer?.error));
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Problem("The server closed the connection.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Problem(inOwnWords(500, chunk.error));
      yield chunk;
    }
  }
}

function explain(error) {
  return error instanceof Problem ? error.message : "The server cannot be reached.";
}

// The server may have been started again, with another model, since it was last asked.
async function meetModel(signal) {
  const get = async (path) => (await call(path, null, signal)).json();
  const [health, models] = await Promise.all([get("health"), get("v1/models")]);
  const name = models.data[0].id;
  if (model && model !== name && turns.length) {
    add({ role: "notice", content: `From here on, the model is ${name}.` });
  }
  [facts, model] = [health, name];
  $("model").textContent = name;
  $("lock").hidden = true;
  $("max_tokens").max = facts.max_tokens;
  for (const id of ["temperature", "top_p", "top_k"]) $(id).placeholder = facts.chat_sampling[id];
  showMode();
  save();
}

// The conversation

const chatting = () => $("mode").value === "chat" || ($("mode").value === "auto" && facts.chats);

function showMode() {
  if (!facts) return;
  const does = chatting() ? "may not answer sensibly" : "continues the text that you type";
  $("about").textContent = `This model was not taught to chat, so it ${does}.`;
  $("about").hidden = facts.chats;
  $("system-label").hidden = !chatting();
  $("message").placeholder = chatting() ? "Message" : "The start of a text";
}

const articles = new WeakMap(); // of the turns

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className, dir: "auto" });
  made.append(...children);
  return made;
}

function following(change) {
  const log = $("log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function add(turn) {
  const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), element("div", ""));
  const article = element("article", turn.role, reasoning, element("div", "text"), element("p", "mark"));
  turns.push(turn);
  articles.set(turn, article);
  $("log").append(article);
  draw(turn);
  $("log").scrollTop = $("log").scrollHeight;
  return turn;
}

function remove(turn) {
  turns = turns.filter((other) => other !== turn);
  articles.get(turn).remove();
}

function draw(turn) {
  const article = articles.get(turn), [reasoning, text, mark] = article.children;
  following(() => {
    reasoning.hidden = !turn.reasoning;
    reasoning.lastChild.textContent = turn.reasoning ?? "";
    const note = article.ariaBusy === "true" ? "" : turn.note;
    const forgotten = turn.forgotten && "Forgotten: this no longer fits in the model's context.";
    mark.textContent = [note, forgotten].filter(Boolean).join(" ");
    article.classList.toggle("forgotten", Boolean(turn.forgotten));
    if (!text.dataset.formatted) {
      text.classList.add("plain");
      text.replaceChildren(...(turn.continues ? [element("mark", "", turn.continues)] : []), turn.content);
    }
  });
  if (turn.role === "assistant" && !turn.continues && turn.content) format(turn, text);
}

// The server turns Markdown into HTML that is safe to show. If it cannot, the text stays plain.
async function format(turn, text) {
  if (text.dataset.asked) return;
  text.dataset.asked = "yes";
  try {
    for (let shown; shown !== turn.content; ) {
      shown = turn.content;
      const { html } = await (await call("markdown", { text: shown })).json();
      following(() => (text.innerHTML = html));
      text.dataset.formatted = "yes";
      text.classList.remove("plain");
      for (const link of text.querySelectorAll("a")) link.target = "_blank";
      await new Promise((resolve) => setTimeout(resolve, 100 + shown.length / 20));
    }
  } catch {
    delete text.dataset.formatted;
    text.classList.add("plain");
    text.textContent = turn.content;
  }
  delete text.dataset.asked;
}

function settings() {
  const given = { temperature: facts.chat_sampling.temperature };
  for (const input of NUMBERS) {
    if (!input.validity.valid) {
      $("drawer").open = true;
      const name = input.labels[0].textContent.trim(), kind = input.step ? "number" : "whole number";
      throw new Problem(`${name} must be a ${kind} from ${input.min} to ${input.max}.`);
    }
    if (input.value) given[input.id] = input.valueAsNumber;
  }
  return { ...given, stream: true, stream_options: { include_usage: true }, prompt_cache_key: cacheKey };
}

async function startAnswer(body, signal) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const remembered = turns.filter((turn) => turn.role !== "notice" && !turn.forgotten && !turn.continues);
  const messages = [...system, ...remembered.map(({ role, content }) => ({ role, content }))];
  const response = await call("v1/chat/completions", { ...body, messages, truncation: "auto" }, signal);
  for (const turn of remembered.slice(0, Number(response.headers.get("X-Forgotten-Messages")))) {
    turn.forgotten = true;
    draw(turn);
  }
  return response;
}

async function receive(response, answer, limit) {
  let started = 0, reason = null;
  for await (const { choices: [choice], usage } of chunks(response)) {
    started ||= performance.now();
    answer.content += choice?.text ?? choice?.delta.content ?? "";
    answer.reasoning += choice?.delta?.reasoning_content ?? "";
    if (!answer.continues) answer.content = answer.content.trimStart();
    reason = choice?.finish_reason ?? reason;
    draw(answer);
    report("Writing…");
    if (!usage) continue;
    const count = usage.completion_tokens, rate = (1000 * count) / (performance.now() - started + 1);
    report(`${count} tokens, ${rate.toFixed(1)} tokens/s.`);
    const cause = count < limit ? "the model's context is full" : "it reached Max tokens";
    answer.note = reason === "length" ? `Cut short: ${cause}.` : "";
  }
}

async function send(text, signal) {
  let question, answer;
  $("message").value = "";
  report("Reading…");
  try {
    await meetModel(signal);
    const body = settings(), continues = chatting() ? undefined : text;
    if (continues) body.max_tokens ??= Math.min(CONTINUED_TOKENS, facts.max_tokens);
    else question = add({ role: "user", content: text });
    const response = await (continues ? call("v1/completions", { ...body, prompt: text }, signal) : startAnswer(body, signal));
    signal.throwIfAborted();
    answer = add({ role: "assistant", content: "", reasoning: "", continues });
    answer.note = INTERRUPTED; // until it is not, in case the page is reloaded
    articles.get(answer).ariaBusy = "true";
    await receive(response, answer, body.max_tokens ?? facts.max_tokens);
  } catch (error) {
    if (signal.reason === "cleared") return;
    report(signal.aborted ? "Stopped." : explain(error), !signal.aborted);
    if (answer?.content || answer?.reasoning) {
      answer.note = signal.aborted ? "Stopped before it was finished." : INTERRUPTED;
    } else {
      [question, answer].filter(Boolean).forEach(remove);
      $("message").value = [text, $("message").value].filter(Boolean).join("\n");
    }
  }
  if (answer) {
    articles.get(answer).ariaBusy = "false";
    draw(answer);
  }
}

// The controls

function setAnswering(controller) {
  answering = controller;
  $("send").textContent = controller ? "Stop" : "Send";
  for (const id of ["log", "status"]) $(id).ariaBusy = String(Boolean(controller));
}

async function checkServer() {
  const wasLocked = !$("lock").hidden;
  try {
    await meetModel();
    if (wasLocked) {
      report("The key is right.");
      turns.forEach(draw);
    }
  } catch (error) {
    report(explain(error), true);
  }
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  $("message").focus();
  if (answering) return answering.abort();
  if (!$("message").value.trim()) return;
  setAnswering(new AbortController());
  await send($("message").value, answering.signal);
  setAnswering(null);
  save();
};
$("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault(); // the second half of a double click
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) $("form").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") answering?.abort();
};
$("clear").onclick = () => {
  answering?.abort("cleared");
  turns.forEach(remove);
  report("");
  $("message").focus();
};
$("mode").onchange = showMode;
$("key").onchange = checkServer;
window.onfocus = () => answering || checkServer();
window.onpagehide = save;

for (const field of FIELDS) field.value = saved.fields?.[field.id] ?? field.value;
turns.splice(0).forEach(add);
checkServer();
