// Sends a prompt through the public API, as any client would, and shows the reply as it comes.

const BROKEN_OFF = "The reply ended before it was complete.";

class Reply {
  #output = h("div.output");
  #facts = h("small", "Waiting…");
  node = h("div.turn.model", this.#output, this.#facts);
  hasOutput = false;
  #began = performance.now();
  #headers = null;

  constructor(model, conversation, { prompt, pictures, settings }, signal) {
    Object.assign(this, { model, conversation, prompt, pictures, settings, signal });
  }

  async fetch() {
    const run = { image: this.#draw, video: this.#film, embedding: this.#embed, reranker: this.#rerank }[this.model.kind] ?? this.#write;
    const summary = await run.call(this);
    this.say(summary);
    this.#route().then((route) => this.say(summary, route && `\n${route}`));
  }

  say(...facts) {
    this.conversation.following(() => show(this.#facts, facts));
  }

  get #seconds() {
    return (performance.now() - this.#began) / 1000;
  }

  #show(...nodes) {
    this.hasOutput = true;
    this.conversation.following(() => this.#output.replaceChildren(...nodes));
  }

  async #post(path, fields, { asForm = false, signal = this.signal } = {}) {
    let body = { model: this.model.name, ...fields };
    if (asForm) {
      const form = new FormData();
      for (const [name, value] of Object.entries(body)) if (value !== undefined) form.append(name, value);
      body = form;
    }
    const reply = await call(`v1/${path}`, { body, signal });
    this.#headers = reply.headers;
    return reply;
  }

  /** A stream's header names the ranks that began it. Only the router's record knows those that finished it. */
  async #route() {
    const { requests = [] } = await statusSince(10 ** 11).catch(() => ({}));
    const record = requests.find(({ request_id }) => request_id === this.#headers.get("x-request-id"));
    const first = this.#headers.get("x-baton-route");
    if (!record) return first && `Began on ${first.replaceAll("=", " ").replaceAll(",", " → ")}`;
    const route = Object.entries(record.route).map((stop) => stop.join(" "));
    return route.join(" → ") + (recovered(record) ? ", after a recovery" : "");
  }

  async #write() {
    const { prompt, pictures } = this;
    const fields = { stream: true, stream_options: { include_usage: true }, ...this.settings };
    const parts = [...pictures.map(({ url }) => ({ type: "image_url", image_url: { url } })), prompt && { type: "text", text: prompt }];
    const [past, question] = [this.conversation.messages, { role: "user", content: pictures.length ? present(parts) : prompt }];
    const chat = this.model.kind === "chat";
    const reply = await (chat ? this.#post("chat/completions", { messages: [...past, question], ...fields }) : this.#post("completions", { prompt, ...fields }));
    const [thought, said, answer] = [new Text(), new Text(), { role: "assistant", content: "" }];
    let first, tokens, finish;
    for await (const { choices, usage } of eventsOf(reply)) {
      if (first === undefined) {
        first = this.#seconds;
        past.push(question, answer);
        this.#show(h("span.quiet", thought), said);
        this.say(`First token after ${duration(first)}`);
      }
      const { text, delta, finish_reason } = choices[0] ?? {};
      this.conversation.following(() => {
        thought.appendData(delta?.reasoning_content ?? "");
        said.appendData(text ?? delta?.content ?? "");
      });
      [answer.content, tokens, finish] = [said.data, usage?.completion_tokens, finish ?? finish_reason];
    }
    if (tokens === undefined) throw new Error(BROKEN_OFF);
    const limit = tokens === this.settings.max_tokens ? "Max tokens" : "the model's limit";
    return [finish === "length" && h("span.warn", `Cut off by ${limit}. `), `${plural(tokens, "token")} in ${duration(this.#seconds)}, the first after ${duration(first)}`];
  }

  async #draw() {
    const image = this.pictures[0]?.file;
    const fields = { prompt: this.prompt, image, stream: true, partial_images: 3, output_format: "jpeg", output_compression: 90 };
    const reply = await this.#post(image ? "images/edits" : "images/generations", fields, { asForm: !!image });
    const previews = [];
    this.say("Denoising…");
    for await (const event of eventsOf(reply)) {
      const done = event.type.endsWith(".completed");
      const picture = (alt) => h("img", { src: `data:image/jpeg;base64,${event.b64_json}`, alt });
      if (!done) previews.push(picture(`Preview ${event.partial_image_index + 1}`));
      const latest = picture(done ? this.prompt : "The latest preview");
      await latest.decode(); // so that its height is known
      this.#show(latest, h("div.previews", previews));
      if (done) return `${event.size}, seed ${event.seed}, in ${duration(this.#seconds)}`;
    }
    throw new Error(BROKEN_OFF);
  }

  /** A job outlives its connection, so Stop waits for the job's id and then deletes it. */
  async #film() {
    const fields = { prompt: this.prompt, input_reference: this.pictures[0]?.file, ...this.settings };
    let job = await (await this.#post("videos", fields, { asForm: true, signal: null })).json();
    const [path, bar, { signal }] = [`v1/videos/${encodeURIComponent(job.id)}`, h("progress", { max: 100, "aria-label": "Progress" }), this];
    this.conversation.following(() => this.#output.append(bar));
    try {
      while (["queued", "in_progress"].includes(job.status)) {
        bar.value = job.progress;
        this.say(job.status === "queued" ? "Queued…" : `${job.progress}% made…`);
        await new Promise((resolve) => setTimeout(resolve, POLL_MS / 2));
        try {
          job = await (await call(path, { signal })).json();
        } catch (error) {
          if (signal.aborted || (error.status < 500 && error.status !== 429)) throw error; // else its router may be restarting
        }
      }
      if (job.status !== "completed") throw new Error(job.error?.message ?? `The video is ${job.status}.`);
      const src = URL.createObjectURL(await (await call(`${path}/content`, { signal })).blob());
      const video = h("video", { src, controls: "", loop: "", playsinline: "", "aria-label": this.prompt });
      Object.assign(video, { muted: true, autoplay: matchMedia("(prefers-reduced-motion: no-preference)").matches });
      await new Promise((resolve) => (video.onloadedmetadata = video.onerror = resolve)); // so that its height is known
      this.#show(video.error ? h("span.warn", "This browser can't play the video.") : video);
      return [`${job.size}, ${job.seconds} s, in ${duration(this.#seconds)} · `, h("a", { href: src, download: `${job.id}.mp4` }, "Save")];
    } finally {
      bar.remove();
      if (signal.aborted) await call(path, { method: "DELETE" }).catch(() => {});
    }
  }

  async #embed() {
    const { embedding } = (await (await this.#post("embeddings", { input: this.prompt })).json()).data[0];
    this.#show(h("code", `[${embedding.slice(0, 12).map((value) => value.toFixed(3)).join(", ")}, …]`));
    return `${plural(embedding.length, "dimension")} in ${duration(this.#seconds)}`;
  }

  async #rerank() {
    const [query, ...documents] = this.prompt.split("\n").filter((line) => line.trim());
    const { results } = await (await this.#post("rerank", { query, documents })).json();
    this.#show(...results.map(({ relevance_score, document }) => h("div", h("code", relevance_score.toFixed(3)), ` ${document.text}`)));
    return `${plural(results.length, "document")} in ${duration(this.#seconds)}`;
  }
}
