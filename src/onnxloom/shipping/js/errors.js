/** The session cannot be made or used. */
export class OnnxLoomError extends Error {
  name = "OnnxLoomError";
}

/** What was fed, or asked for, does not fit the model. */
export class FeedError extends OnnxLoomError {
  name = "FeedError";
}

/** A node cannot take the values that reached it, or memory has run out. */
export class RunError extends OnnxLoomError {
  name = "RunError";
}

export function listed(names) {
  return names.map((name) => `'${name}'`).join(", ");
}
