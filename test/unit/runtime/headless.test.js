import { isHopeless } from "../../../features/runtime/headless.ts";
import { table } from "../../harness/states.js";

table(
  "status 402 means an empty account whatever its text, unless that names a reset",
  (errorMessage) => isHopeless({ stopReason: "error", errorMessage, timestamp: 0 }),
  [
    ["402 Prompt tokens limit exceeded: 230799 > 91442", true],
    ["402 Allowance used. Resets in 2h.", false],
  ],
);
