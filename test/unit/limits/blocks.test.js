import { exitCode } from "../../../features/limits/endings.ts";
import { after, prepared, started, stepOf, table } from "../../harness/states.js";

const blocked = (options) => after(started(options), Array(4).fill({ claim: "blocked", needs: "a key" }));

table(
  "the steps after four blocked rounds",
  (options) =>
    blocked(options)
      .map((state) => stepOf(prepared(state)))
      .join(", "),
  [
    [{ "until-done": true }, "send, wait 60, wait 240, stop blocked"],
    [{ "until-claimed": true }, "send, wait 60, wait 240, stop blocked"],
    [{}, "send, send, wait 2, wait 4"],
    [{ "until-done": true, delay: 10 }, "wait 10, wait 10, wait 10, wait 10"],
  ],
);

table("the exit code", (ending) => exitCode(ending, { "until-done": true }), [["blocked", 3]]);
