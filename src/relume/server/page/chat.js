// Text from the user or the model enters the page only as text nodes.

const $ = (id) => document.getElementById(id);
let messages = [];
let running = null; // the AbortController of the answer under way

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("key").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The answer broke off.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.flatMap((event) => event.match(/^data: (.*)/s)?.[1] ?? [])) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function showAnswer(response, answer) {
  const turn = add($("log"), "article", { className: "assistant" });
  const [thought, text, speed] = ["thought", "text", "speed"].map((className) => add(turn, "div", { className }));
  let started; // when the first token came
  let tokens = 0;
  let cut = "";
  for await (const { choices: [choice], usage } of chunks(response)) {
    if (choice?.delta.role) continue; // that chunk holds no token
    started ??= performance.now();
    const following = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 60;
    thought.textContent += choice?.delta.reasoning_content ?? "";
    answer.content += choice?.delta.content ?? "";
    text.textContent = answer.content.trimStart();
    if (choice?.finish_reason === "length") cut = " · cut off at the end of the context";
    tokens = usage?.completion_tokens ?? tokens + 1; // a chunk is about a token, until the count comes
    const rate = (1000 * (tokens - 1)) / Math.max(1, performance.now() - started);
    speed.textContent = `${tokens} tokens · ${rate.toFixed(1)} tokens/s${cut}`;
    if (following) $("log").scrollTop = $("log").scrollHeight;
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function send() {
  const text = $("text").value;
  const pictures = [...$("attached").children];
  if (running || !(text.trim() || pictures.length)) return;
  const parts = pictures.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const answer = { role: "assistant", content: "" };
  const turn = add($("log"), "article", { className: "user" });
  for (const { src, alt } of pictures) add(turn, "img", { src, alt });
  add(turn, "div", { className: "text", textContent: text });
  $("log").scrollTop = $("log").scrollHeight;
  $("text").value = $("problem").textContent = $("attached").textContent = "";
  setRunning(new AbortController());
  let response;
  try {
    const body = { messages: [...messages, question], stream: true, stream_options: { include_usage: true } };
    response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
    messages.push(question, answer);
    await showAnswer(response, answer);
  } catch (error) {
    if (error.name !== "AbortError") $("problem").textContent = error.message;
    if (!response) {
      // No answer began, so the question goes back to be edited.
      turn.remove();
      $("text").value = text + $("text").value;
      $("attached").prepend(...pictures);
    }
  } finally {
    setRunning(null);
  }
}

function attach(file) {
  const reader = new FileReader();
  reader.onload = () => {
    const picture = add($("attached"), "img", { src: reader.result, alt: file.name, title: "Click to remove" });
    picture.onclick = () => picture.remove();
  };
  reader.onerror = () => ($("problem").textContent = `${file.name} cannot be read.`);
  reader.readAsDataURL(file);
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = $("key").hidden ? error.message : "Enter the server's API key above.";
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("composer").onsubmit(event);
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").textContent = $("problem").textContent = "";
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  [...$("files").files].forEach(attach);
  $("files").value = "";
};
$("key").onchange = showModel;
showModel();
