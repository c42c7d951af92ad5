import { turnedOn } from "../../../features/policy/turn-on.ts";
import { started, table } from "../../harness/states.js";

table(
  "/loop grants the limits anew after an ending, and not after a pause",
  (more) => turnedOn({ ...started({ max: 5 }), iteration: 3, ...more }, "G", { max: 5 }, 1000).base,
  [
    [{ phase: "off", stopped: "asked" }, 3],
    [{ phase: "off", stopped: "paused" }, 0],
    [{ phase: "running" }, 0],
  ],
);
