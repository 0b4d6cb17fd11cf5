// The playground's form, and a conversation for each model. `replies.js` has the calls to the API.

const HINTS = {
  chat: "Chat with the model, and watch the request pass from rank to rank.",
  completion: "This model has no chat template. It continues the text that you give it.",
  embedding: "Give a text to see its embedding.",
  reranker: "Give a query on the first line, and a document on each further line.",
  image: "Describe an image. Previews appear while it is denoised.",
  video: "Describe a video. It plays here once it is made.",
};
const PICTURE_USES = { chat: "to ask about it", image: "to edit it", video: "as its first frame" };
const NUMBERS = {
  limit: { kinds: ["chat", "completion"], field: "max_tokens", rule: "Max tokens must be a whole number from 1 up, or empty." },
  temperature: { kinds: ["chat", "completion"], field: "temperature", rule: "Temperature must be from 0 to 2, or empty." },
  seconds: { kinds: ["video"], field: "seconds", rule: "Seconds must be above 0, or empty." },
};

/** It goes on while another model is shown. */
class Conversation {
  turns = h("div.turns");
  messages = [];
  running = null; // an AbortController
  draft = "";
  pictures = []; // for the next message
  problem = "";

  /** Keeps the end in view through a change, unless the reader has scrolled up. */
  following(change) {
    const { turns } = this;
    const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    change();
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  }

  clear() {
    this.running?.abort();
    for (const video of this.turns.querySelectorAll("video")) URL.revokeObjectURL(video.src);
    this.turns.replaceChildren();
    Object.assign(this, { messages: [], problem: "" });
  }
}

class Playground {
  #model = null;
  #conversations = new Map();
  #shown = null;

  constructor() {
    $("clear").onclick = () => {
      this.#shown.clear();
      this.#drawForm();
    };
    // The button turns into its opposite, which the second click of a double click would press.
    $("send").onclick = (event) => event.detail > 1 || (this.#shown.running ? this.#shown.running.abort() : this.#submit());
    $("prompt").oninput = () => (this.#shown.draft = $("prompt").value);
    $("ask").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.target.matches("button")) return;
      event.preventDefault();
      if (!this.#shown.running) this.#submit();
    };
    $("pictures").onclick = ({ target }) => {
      const button = target.closest("button");
      if (!button) return;
      this.#shown.pictures.splice(button.value, 1);
      this.#drawForm();
      $("prompt").focus();
    };
    onFiles((files) => this.#attach(files));
  }

  use(model) {
    if (!this.#conversations.has(model.name)) this.#conversations.set(model.name, new Conversation());
    const conversation = this.#conversations.get(model.name);
    const pictureHint = model.takes_pictures ? ` Choose, paste or drop a picture ${PICTURE_USES[model.kind]}.` : "";
    conversation.turns.dataset.hint = HINTS[model.kind] + pictureHint;
    if (conversation !== this.#shown) {
      $("turns").replaceChildren(conversation.turns);
      conversation.turns.scrollTop = conversation.turns.scrollHeight;
    }
    [this.#model, this.#shown] = [model, conversation];
    this.#drawForm();
  }

  #drawForm() {
    const [model, { running, draft, pictures, problem }] = [this.#model, this.#shown];
    if ($("prompt").value !== draft) $("prompt").value = draft;
    $("prompt").placeholder = model.kind === "chat" ? "Message" : "Prompt";
    for (const [id, { kinds }] of Object.entries(NUMBERS)) $(id).parentNode.hidden = !kinds.includes(model.kind);
    $("attach").hidden = !model.takes_pictures;
    $("file").multiple = model.kind === "chat";
    drawAttached(pictures);
    show($("send"), running ? "Stop" : "Send");
    show($("problem"), problem);
  }

  async #attach(files) {
    const [model, conversation] = [this.#model, this.#shown];
    try {
      if (!model.takes_pictures) throw new Error(`${model.name} does not take pictures.`);
      const read = await Promise.all(files.map(readPicture));
      conversation.pictures = model.kind === "chat" ? [...conversation.pictures, ...read] : read.slice(-1);
      conversation.problem = "";
    } catch (error) {
      conversation.problem = error.message;
    }
    this.#drawForm();
  }

  #submit() {
    const [model, conversation] = [this.#model, this.#shown];
    const numbers = Object.entries(NUMBERS).filter(([, { kinds }]) => kinds.includes(model.kind));
    const [wrong, { rule }] = numbers.find(([id]) => !$(id).validity.valid) ?? [null, { rule: "" }];
    conversation.problem = rule;
    if (wrong) $(wrong).focus();
    else if (conversation.draft.trim() || (model.kind === "chat" && conversation.pictures.length)) {
      const given = numbers.filter(([id]) => $(id).value).map(([id, { field }]) => [field, $(id).valueAsNumber]);
      this.#send(model, conversation, Object.fromEntries(given));
    }
    this.#drawForm();
  }

  async #send(model, conversation, settings) {
    const { draft: prompt, pictures, turns } = conversation;
    const asked = h("div.turn.user", pictures.map(({ url, file }) => h("img", { src: url, alt: file.name })), prompt);
    const running = new AbortController();
    const reply = new Reply(model, conversation, { prompt, pictures, settings }, running.signal);
    Object.assign(conversation, { running, draft: "", pictures: [] });
    turns.append(asked, reply.node);
    turns.scrollTop = turns.scrollHeight;
    try {
      await reply.fetch();
    } catch (error) {
      if (running.signal.aborted) reply.say("Stopped");
      else if (reply.hasOutput) reply.say(h("span.bad", explain(error)));
      else {
        asked.remove();
        reply.node.remove();
        conversation.draft = [prompt, conversation.draft].filter(Boolean).join("\n");
        conversation.pictures = model.kind === "chat" || !conversation.pictures.length ? [...pictures, ...conversation.pictures] : conversation.pictures;
        conversation.problem = explain(error);
      }
    }
    conversation.running = null;
    this.#drawForm();
  }
}
