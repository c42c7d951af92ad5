// Gives a feature one object of a class for each session.
import { Loop } from "../../index.ts";

const owned = new WeakMap<Loop, Map<unknown, unknown>>();

/** The session's object of this class. It is made when it is first needed. */
export function service<Thing>(loop: Loop, kind: new (session: Loop) => Thing): Thing {
  const things = owned.get(loop) ?? new Map<unknown, unknown>();
  owned.set(loop, things);
  if (!things.has(kind)) things.set(kind, new kind(loop));
  return things.get(kind) as Thing;
}
