// Reads the code and the weights, from wherever they are.

import { OnnxLoomError } from "./errors.js";

/** Starts to read bytes, a URL or a path. Gives the file's `name` for messages, and a function that takes its parts. */
export function opened(source, role) {
  const isAddress = typeof source === "string" || source instanceof URL;
  const name = isAddress ? `${role} at ${String(source).slice(0, 200)}` : role;
  const pending = isAddress ? streamAt(source) : streamOf(source);
  // If the other file fails first, nobody waits for this one.
  pending.catch(() => {});

  async function read(take) {
    try {
      const reader = (await pending).getReader();
      for (let part = await reader.read(); !part.done; part = await reader.read()) take(part.value);
    } catch (cause) {
      if (cause instanceof OnnxLoomError) throw cause;
      throw new OnnxLoomError(`Cannot load ${name}: ${cause.message}`, { cause });
    }
  }

  return { name, read };
}

async function streamOf(bytes) {
  const isBuffer = Object.prototype.toString.call(bytes) === "[object ArrayBuffer]";
  if (!isBuffer && !ArrayBuffer.isView(bytes)) throw new TypeError("it must be given as bytes, a URL or a path");
  const view = isBuffer ? new Uint8Array(bytes) : new Uint8Array(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  return new ReadableStream({
    start(controller) {
      controller.enqueue(view);
      controller.close();
    },
  });
}

async function streamAt(address) {
  if (globalThis.process?.versions?.node && !/^(https?|data|blob):/i.test(address)) {
    // Bundlers must not try to resolve this for a browser.
    const specifier = "node:fs/promises";
    const files = await import(/* @vite-ignore */ /* webpackIgnore: true */ specifier);
    return streamOf(await files.readFile(/^file:/i.test(address) ? new URL(address) : address));
  }
  const response = await fetch(address);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  if (response.headers.get("content-type")?.startsWith("text/html")) {
    throw new Error("the server answered with a page, as many do for a file that is missing");
  }
  return response.body;
}
