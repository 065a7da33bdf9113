// The client for the gateway's API. Paths are relative, so that it works behind a proxy that adds a prefix.

import { secondsSince } from "./format.js";

const LIST_TIMEOUT_MS = 10_000;
const PING_TIMEOUT_MS = 60_000;
// For each task, the path and body of the cheapest request that makes the model work.
const PING_REQUESTS = new Map([
  ["generate", ["v1/completions", { prompt: "Hi", max_tokens: 1 }]],
  ["embed", ["v1/embeddings", { input: "Hi" }]],
  ["rerank", ["v1/rerank", { query: "Hi", documents: ["Hi"] }]],
]);

/** An error that the gateway sent, as a response or as an event in a stream. */
export class ApiError extends Error {
  /** `body` has OpenAI's shape or TGI's, unless a proxy wrote it. */
  constructor(status, body) {
    const message = body?.error?.message ?? body?.error;
    super(typeof message === "string" ? message : `The answer had the status ${status} and no message.`);
    this.status = status;
    this.code = body?.error?.code;
  }
}

export class Gateway {
  #headers;

  constructor(key) {
    this.#headers = key ? { Authorization: `Bearer ${key}` } : {};
  }

  overview = () => this.#read("roundhouse/v1/models");

  names = async () => (await this.#read("v1/models")).data;

  /** Loads or unloads the endpoint `id`. `verb` is "load" or "unload". */
  loadOrUnload = (verb, id) => this.#send(`roundhouse/v1/models/${encodeURIComponent(id)}/${verb}`, {});

  /**
   * Times a request to an endpoint, and returns `{ isReal, seconds, endpoint }`.
   * A health check can pass while the model is stuck, so a loaded model gets a real inference request.
   */
  async ping({ modelName, task, isLoaded }) {
    if (isLoaded && PING_REQUESTS.has(task)) {
      const [path, body] = PING_REQUESTS.get(task);
      try {
        return { isReal: true, ...(await this.#timed(path, { model: modelName, ...body })) };
      } catch (error) {
        if (error.code !== "route_not_supported") throw error;
      }
    }
    return { isReal: false, ...(await this.#timed(`models/${encodeURIComponent(modelName)}/health`)) };
  }

  /** Starts a streamed chat. Returns the endpoint that took the request, and an iterator over the chunks. */
  async chat(request, signal) {
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    const response = await this.#send("v1/chat/completions", body, signal);
    return { endpoint: servingEndpoint(response), chunks: chunksOf(response) };
  }

  /** Sends a request, and returns how long the whole response took and which endpoint served it. */
  async #timed(path, body) {
    const start = performance.now();
    const response = await this.#send(path, body, AbortSignal.timeout(PING_TIMEOUT_MS));
    await response.arrayBuffer();
    return { seconds: secondsSince(start), endpoint: servingEndpoint(response) };
  }

  async #read(path) {
    return (await this.#send(path, undefined, AbortSignal.timeout(LIST_TIMEOUT_MS))).json();
  }

  /** POSTs `body` as JSON, or GETs if there is none. Throws an error for the user unless the status is 2xx. */
  async #send(path, body, signal) {
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: body ? { ...this.#headers, "Content-Type": "application/json" } : this.#headers,
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal,
    }).catch((error) => {
      if (error.name === "AbortError") throw error;
      throw new Error(error.name === "TimeoutError" ? "No answer came in time." : "The gateway cannot be reached.");
    });
    if (!response.ok) throw new ApiError(response.status, await response.json().catch(() => null));
    return response;
  }
}

const servingEndpoint = (response) => response.headers.get("X-Roundhouse-Endpoint");

/** Yields the decoded data of each server-sent event until [DONE]. Throws if the stream fails or is cut. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  try {
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new Error("The connection ended before the answer did.");
      const lines = (partialLine + value).split("\n");
      partialLine = lines.pop();
      for (const line of lines) {
        const data = line.startsWith("data:") && line.slice(5).trim();
        if (data === "[DONE]") return;
        if (!data) continue;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new ApiError(response.status, chunk);
        yield chunk;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
