import { stepTimeout } from "../../../features/limits/hangs.ts";
import { table } from "../../harness/states.js";

table(
  "a shell call's own timeout holds if it is the longer",
  (call) => stepTimeout({ "step-timeout": 60 }, ...call),
  [
    [["bash", {}], 60],
    [["bash", { timeout: 10 }], 60],
    [["bash", { timeout: 600 }], 602],
    [["fetch", { timeout: 600 }], 60],
  ],
);
